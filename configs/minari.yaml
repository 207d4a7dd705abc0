# Minari, for Q-learning:  robofeed fit --config minari --data.root ~/.minari/datasets/DATASET_ID
data:
  class_path: robofeed.datamodules.MinariDataModule
  init_args:
    root: data/minari
    keys: null  # such as {observation.state: [observations/observation, observations/desired_goal]}
    batch_size: 256
    collate:
      class_path: robofeed.collate.TransitionCollator
      init_args:
        horizon_steps: 1

# D4RL, for Q-learning:  robofeed fit --config d4rl --data.root FILE
data:
  class_path: robofeed.datamodules.D4rlDataModule
  init_args:
    root: data/d4rl
    max_episode_steps: null  # the environment's limit, if the file has no timeouts
    batch_size: 256
    collate:
      class_path: robofeed.collate.TransitionCollator
      init_args:
        horizon_steps: 1
        use_reward: true  # false for OGBench, which stores none

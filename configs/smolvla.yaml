# The batch of LeRobot's SmolVLA, which resizes, pads and tokenizes for itself. It is normalized
# already, so leave the normalizer out of LeRobot's preprocessor.
data:
  class_path: robofeed.datamodules.LeRobotDataModule  # or any other format, by --data rlds
  init_args:
    root: data/lerobot
    default_task: null  # an instruction, for data that has none
    stats_file: null  # its policy_preprocessor.json, to keep a checkpoint's statistics
    normalize:
      observation.state: mean_std
      action: mean_std
    collate:
      class_path: robofeed.collate.LeRobotCollator
      init_args:
        action_steps: 50

# A LeRobot dataset:  robofeed fit --config lerobot --data.root DIR
data:
  class_path: robofeed.datamodules.LeRobotDataModule
  init_args:
    root: data/lerobot  # or null, with a repo_id such as lerobot/pusht
    repo_id: null
    cameras: null  # all that have files
    image_size: [224, 224]
    cache_frames: false  # true decodes every frame once, if the disk has room
    collate:  # robofeed.collate.LeRobotCollator gives LeRobot's own batches
      class_path: robofeed.collate.WindowCollator
      init_args:
        action_steps: 16

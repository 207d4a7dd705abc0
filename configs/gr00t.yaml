# GR00T's batch.
data:
  class_path: robofeed.datamodules.LeRobotDataModule  # or any other format, by --data rlds
  init_args:
    root: data/lerobot
    default_task: null  # an instruction, for data that has none
    stats_file: null  # its statistics.json, to keep a checkpoint's statistics
    augment:  # 230 of 256 pixels
      - class_path: robofeed.transforms.CropRotateJitter
        init_args: {crop: 0.9, degrees: 0, brightness: 0, contrast: 0, saturation: 0}
    eval_transforms:
      - class_path: robofeed.transforms.CenterCrop
        init_args: {crop: 0.9}
    collate:
      class_path: robofeed.collate.Gr00tCollator
      init_args:
        action_steps: 40
        width: 132
        embodiment_id: 10  # a new robot
        processor: null  # nvidia/Cosmos-Reason2-2B turns video and language into the backbone's inputs

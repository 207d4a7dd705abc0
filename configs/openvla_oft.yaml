# OpenVLA-OFT's batch.
data:
  class_path: robofeed.datamodules.LeRobotDataModule  # or any other format, by --data rlds
  init_args:
    root: data/lerobot
    cameras: null  # The model takes the main camera first, and then the wrists'.
    default_task: null  # an instruction, for data that has none
    stats_file: null  # its dataset_statistics.json, to keep a checkpoint's statistics
    normalize:  # For ALOHA, min_max without `skip`, and 25 steps.
      observation.state: {mode: quantile, clip: true}
      action: {mode: quantile, clip: true, skip: [-1]}  # The gripper stays raw: `keys` can put it last.
    collate:
      class_path: robofeed.collate.OpenVlaCollator
      init_args:
        action_steps: 8
        tokenizer: null  # openvla/openvla-7b adds input_ids, attention_mask and labels
        max_tokens: null  # their length, which a mixture needs; by default each batch's longest

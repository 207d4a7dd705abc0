# openpi's batch for pi0 and pi0.5.
data:
  class_path: robofeed.datamodules.LeRobotDataModule  # or any other format, by --data rlds
  init_args:
    root: data/lerobot
    default_task: null  # an instruction, for data that has none
    stats_file: null  # its norm_stats.json, to keep a checkpoint's statistics
    collate:
      class_path: robofeed.collate.OpenPiCollator
      init_args:
        cameras: null  # by their names; or {base_0_rgb: top, left_wrist_0_rgb: wrist}
        action_steps: 50
        width: 32
        tokenizer: null  # google/paligemma-3b-pt-224 adds tokenized_prompt
        state_bins: null  # 256 for pi0.5: the state in the prompt, and normalization by quantiles

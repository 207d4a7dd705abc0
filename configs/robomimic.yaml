# robomimic, MimicGen, LIBERO or Isaac Lab:  robofeed fit --config robomimic --data.root FILE_OR_DIR
# The windows are SequenceDataset's for frame_stack 1 and seq_length 10.
data:
  class_path: robofeed.datamodules.RobomimicDataModule
  init_args:
    root: data/robomimic
    mask: null  # such as 20_percent
    orientation: none  # flip puts LIBERO's frames upright
    keys: null  # such as {observation.state: [robot0_eef_pos, robot0_eef_quat, object]}
    normalize: {}  # robomimic's default
    collate:
      class_path: robofeed.collate.HorizonCollator
      init_args:
        horizon: 10  # frame_stack - 1 + seq_length
        pad_before: 0  # frame_stack - 1; 0 without pad_frame_stack
        pad_after: 9  # seq_length - 1; 0 without pad_seq_length

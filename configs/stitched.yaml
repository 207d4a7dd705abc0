# DPPO's .npz or .pkl files:  robofeed fit --config stitched --data.root DIR
data:
  class_path: robofeed.datamodules.StitchedDataModule
  init_args:
    root: data/dppo  # a folder with train.npz (and val.npz), or one file
    device: null  # auto keeps a small dataset on the training device
    normalize: {}  # DPPO's files are normalized already
    batch_size: 256
    collate:
      class_path: robofeed.collate.WindowCollator
      init_args:
        action_steps: 4

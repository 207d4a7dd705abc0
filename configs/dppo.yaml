# The data recipe of DPPO's pre-training. Batches are Batch(actions, conditions).
data:
  class_path: robofeed.datamodules.StitchedDataModule
  init_args:
    root: data/dppo
    val_fraction: 0  # DPPO does not validate
    batch_size: 256
    collate:
      class_path: robofeed.collate.SequenceCollator
      init_args:
        horizon_steps: 4
        cond_steps: 1
        img_cond_steps: 1
        use_img: false  # true adds conditions["rgb"] as uint8

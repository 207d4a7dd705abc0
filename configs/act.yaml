# The data recipe of ACT as ACT++ trains it. Batches are (images, qpos, actions, is_pad).
data:
  class_path: robofeed.datamodules.AlohaDataModule
  init_args:
    root: data/aloha
    cameras: null  # list them in the order that your checkpoint was trained with
    base_action: always  # 16 action columns; never for the original ACT's 14
    val_fraction: 0.01  # the original ACT holds out 0.2
    batch_size: 8
    collate:
      class_path: robofeed.collate.ActCollator
      init_args:
        chunk_size: 100

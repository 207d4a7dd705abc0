# The data recipe of ACT++'s Diffusion policy: actions in [-1, 1], and augmented images.
data:
  class_path: robofeed.datamodules.AlohaDataModule
  init_args:
    root: data/aloha
    cameras: null  # list them in the order that your checkpoint was trained with
    base_action: always
    val_fraction: 0.01
    batch_size: 32
    normalize:
      observation.state: mean_std
      action: min_max
    augment:
      - class_path: robofeed.transforms.CropRotateJitter
    collate:
      class_path: robofeed.collate.ActCollator
      init_args:
        chunk_size: 32
        padding: raw_zeros  # as ACT++ does; last_action keeps padding within [-1, 1]

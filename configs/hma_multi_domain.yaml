# HMA's pre-training over domains whose action widths differ: each batch is of one domain.
data:
  class_path: robofeed.datamodules.MixtureDataModule
  init_args:
    datasets:
      bridge:
        class_path: robofeed.datamodules.MemmapDataModule
        init_args: {root: data/hma}
      kuka:
        class_path: robofeed.datamodules.MemmapDataModule
        init_args: {root: data/hma_kuka}
    temperature: 3  # shares by the cube root of the sizes
    mix_batches: false
    batch_size: 32
    collate:
      class_path: robofeed.collate.MaskGitCollator
      init_args:
        window_size: 12

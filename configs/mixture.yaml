# Datasets of any formats as one. Address one as --data.datasets.NAME.root DIR
data:
  class_path: robofeed.datamodules.MixtureDataModule
  init_args:
    datasets:
      robot:
        class_path: robofeed.datamodules.AlohaDataModule
        init_args: {root: data/mobile}
      replay:
        class_path: robofeed.datamodules.ZarrDataModule
        init_args: {root: data/replay.zarr}
    weights: {robot: 2, replay: 1}  # shares of the samples; null for shares by size
    pad: true  # pad and mask unequal widths and missing cameras
    stats_from: each  # or pooled, or a dataset's name
    image_size: [96, 96]
    collate:
      class_path: robofeed.collate.WindowCollator
      init_args:
        action_steps: 8

# An HMA or 1X folder:  robofeed fit --config memmap --data.root DIR
data:
  class_path: robofeed.datamodules.MemmapDataModule
  init_args:
    root: data/hma  # the folder with video.bin, or the one above train and val folders
    domain: null  # overrides the stored name
    filter_interrupts: true  # false reads a file without segment ids as one episode
    collate:
      class_path: robofeed.collate.WindowCollator
      init_args:
        obs_steps: 2
        action_steps: 4

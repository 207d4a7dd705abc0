# The data recipe of HMA for one domain, on latents or on tokens. Batches are HMA's dict.
data:
  class_path: robofeed.datamodules.MemmapDataModule
  init_args:
    root: data/hma
    batch_size: 32
    collate:
      class_path: robofeed.collate.MaskGitCollator
      init_args:
        window_size: 12
        natural_hz: 2  # the stride is the dataset's rate over this
        non_mlm_ratio: 0.2
        num_prompt_frames: 4
        num_factored_vocabs: 2  # for tokens, as in HMA's d256 model

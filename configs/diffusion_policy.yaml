# The data recipe of Diffusion Policy: its sampler's windows, and its `limits` normalization.
data:
  class_path: robofeed.datamodules.ZarrDataModule
  init_args:
    root: data/replay.zarr
    pusht_state: agent  # on Push-T, the policy must find the block in the images
    stats_dir: null  # the root again fits on held-out episodes too, as Diffusion Policy does
    val_fraction: 0.02
    batch_size: 64
    normalize:
      observation.state: min_max
      action: min_max
    transforms:  # images in [-1, 1]
      - class_path: torchvision.transforms.v2.Normalize
        init_args: {mean: [0.5], std: [0.5]}
    collate:
      class_path: robofeed.collate.HorizonCollator
      init_args:
        horizon: 16
        pad_before: 1  # n_obs_steps - 1
        pad_after: 7  # n_action_steps - 1
        obs_steps: 2  # null reads all 16 observations

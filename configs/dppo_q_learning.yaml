# The data recipe of DPPO's offline Q-learning baselines. Batches are TransitionWithReturn.
data:
  class_path: robofeed.datamodules.StitchedDataModule
  init_args:
    root: data/dppo
    val_fraction: 0
    batch_size: 256
    collate:
      class_path: robofeed.collate.TransitionCollator
      init_args:
        horizon_steps: 1
        discount_factor: 0.99
        get_mc_return: true
        chunk_reward: false  # true sums a longer chunk's rewards, discounted

# Mobile ALOHA's co-training: half of the samples are the task's, half static ALOHA's.
data:
  class_path: robofeed.datamodules.MixtureDataModule
  init_args:
    datasets:
      task:
        class_path: robofeed.datamodules.AlohaDataModule
        init_args: {root: data/mobile, base_action: always, val_fraction: 0.01}
      static:
        class_path: robofeed.datamodules.AlohaDataModule
        init_args: {root: data/aloha, base_action: always}
    weights: {task: 5, static: 5}  # ACT++'s sample_weights
    train_only: [static]
    stats_from: task  # ACT++'s stats_dir; pooled where it has none
    batch_size: 16
    collate:
      class_path: robofeed.collate.ActCollator
      init_args:
        chunk_size: 100

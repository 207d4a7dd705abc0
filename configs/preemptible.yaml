# For machines that can be taken away. Add it to a data config, and repeat the same command after
# every interruption:  robofeed fit --config act --config preemptible --data.root DIR
ckpt_path: last  # starts afresh while there is no checkpoint
trainer:
  default_root_dir: run
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        dirpath: run/checkpoints  # fixed, so that every restart finds it; one folder for each run
        every_n_train_steps: 500
        save_last: true
        enable_version_counter: false

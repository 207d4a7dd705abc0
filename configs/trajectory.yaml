# A folder of the DynaMo family:  robofeed fit --config trajectory --data.root DIR
data:
  class_path: robofeed.datamodules.TrajectoryDataModule
  init_args:
    root: data/pusht  # Push-T, block push, kitchen, LIBERO goal, Cube or DINO-WM's
    relative: false  # true reads Push-T's rel_actions.pth
    action_scale: null  # the layout's own divisor
    collate:
      class_path: robofeed.collate.WindowCollator
      init_args:
        obs_steps: 2
        action_steps: 5

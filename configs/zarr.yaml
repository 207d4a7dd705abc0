# A Diffusion Policy replay buffer:  robofeed fit --config zarr --data.root STORE.zarr
data:
  class_path: robofeed.datamodules.ZarrDataModule
  init_args:
    root: data/replay.zarr
    cameras: null  # every array of images; [] for none
    keys: null  # such as {observation.state: [robot_eef_pose, gripper_width]}
    batch_size: 64
    collate:
      class_path: robofeed.collate.WindowCollator
      init_args:
        obs_steps: 2
        action_steps: 8

# One HDF5 or .npz file for each episode:  robofeed fit --config arrays --data.root DIR
data:
  class_path: robofeed.datamodules.ArraysDataModule
  init_args:
    root: data/arrays  # searched at any depth for .hdf5, .h5 and .npz files
    keys: null  # such as {observation.state: [arm/q, gripper], action: command}
    cameras: null  # all arrays of colour frames, and all videos
    videos: null  # such as {wrist: "{stem}_wrist.mp4"}
    channel_order: standard  # rgb if JPEGs look swapped in an image viewer; bgr if raw frames do
    collate:
      class_path: robofeed.collate.WindowCollator
      init_args:
        action_steps: 16

# ALOHA / ACT HDF5 files:  robofeed fit --config aloha --data.root DIR
data:
  class_path: robofeed.datamodules.AlohaDataModule
  init_args:
    root: data/aloha  # searched at any depth for .hdf5 and .h5 files
    cameras: null  # all; or in your order, such as [cam_high, cam_left_wrist]
    channel_order: rgb  # bgr if the stored JPEGs look right in an image viewer
    base_action: auto  # append the mobile base's two columns if they are stored
    skip_mirrored_data: false
    image_size: [240, 320]
    batch_size: 16
    collate:
      class_path: robofeed.collate.WindowCollator
      init_args:
        obs_steps: 1
        action_steps: 16

# Raw DROID, with trajectory.h5 and MP4 files:  robofeed fit --config droid_raw --data.root DIR
data:
  class_path: robofeed.datamodules.ArraysDataModule
  init_args:
    root: data/droid_raw
    include: "*trajectory.h5"
    where: null  # success, to leave out the failures
    keys:
      observation.state:
        - observation/robot_state/joint_positions
        - observation/robot_state/gripper_position
      action: [action/joint_velocity, action/gripper_position]  # as openpi has it
    metadata: "metadata_*.json"  # says which camera has which serial number
    videos:
      exterior_1: "recordings/MP4/{ext1_cam_serial}.mp4"
      exterior_2: "recordings/MP4/{ext2_cam_serial}.mp4"
      wrist: "recordings/MP4/{wrist_cam_serial}.mp4"
    keep_rows: observation/controller_info/movement_enabled
    drop_last: 1  # a video may lack the last row's frame
    fps: 15
    image_size: [180, 320]
    collate:
      class_path: robofeed.collate.WindowCollator
      init_args:
        action_steps: 16
        features: []  # [task] adds the task that the operator was given

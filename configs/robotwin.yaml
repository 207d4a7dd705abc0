# RoboTwin 2.0, with joint_action/ and observation/:  robofeed fit --config robotwin --data.root DIR
data:
  class_path: robofeed.datamodules.ArraysDataModule
  init_args:
    root: data/robotwin  # the folder with data/ and instructions/, or any above it
    keys:
      observation.state: &joints
        - joint_action/left_arm
        - joint_action/left_gripper
        - joint_action/right_arm
        - joint_action/right_gripper
      action: *joints
    shift: {action: 1}  # no action is stored: it is the next row's state
    cameras: [head_camera, left_camera, right_camera]
    channel_order: rgb  # the recorder gave RGB to OpenCV, which swapped red and blue
    metadata: "../instructions/{stem}.json"  # the task is the first wording under "seen"
    collate:
      class_path: robofeed.collate.WindowCollator
      init_args:
        action_steps: 16
        features: []  # [task] adds the instruction

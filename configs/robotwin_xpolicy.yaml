# Newer RoboTwin and RMBench, with state/, action/ and vision/ as XPolicyLab has them:
#   robofeed fit --config robotwin_xpolicy --data.root DIR
data:
  class_path: robofeed.datamodules.ArraysDataModule
  init_args:
    root: data/robotwin_xpolicy
    keys:
      observation.state:
        - state/left_arm_joint_states
        - state/left_ee_joint_states
        - state/right_arm_joint_states
        - state/right_ee_joint_states
      action:  # the recorder has shifted these by a row already
        - action/left_arm_joint_states
        - action/left_ee_joint_states
        - action/right_arm_joint_states
        - action/right_ee_joint_states
    cameras: [cam_head, cam_left_wrist, cam_right_wrist]
    channel_order: rgb  # red and blue are swapped, except in JPEGs that are marked XPL-RGB1
    collate:
      class_path: robofeed.collate.WindowCollator
      init_args:
        action_steps: 16
        features: []  # [task] adds the instruction

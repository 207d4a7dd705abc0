# RLDS / Open X-Embodiment shards:  robofeed fit --config rlds --data.root DIR
data:
  class_path: robofeed.datamodules.RldsDataModule
  init_args:
    root: data/rlds  # the folder with dataset_info.json, or one above it
    cameras: null  # all; many datasets fill unused cameras with black frames
    keys: null  # such as {action: [action/world_vector, action/gripper_closedness_action]}
    normalize:
      observation.state: quantile
      action: quantile
    collate:
      class_path: robofeed.collate.WindowCollator
      init_args:
        action_steps: 16
        features: []  # [task] adds the instruction

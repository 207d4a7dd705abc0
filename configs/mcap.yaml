# ROS 2 bags and MCAP files:  robofeed fit --config mcap --data.root DIR
data:
  class_path: robofeed.datamodules.McapDataModule
  init_args:
    root: data/bags  # searched at any depth; each bag or file is an episode
    keys: null  # by the topics' names; or such as {observation.state: /joint_states.position}
    cameras: null  # every colour image topic
    fps: 30  # each step takes the latest message of every topic
    max_age: 0.25  # seconds; an older message is an error
    image_size: [240, 320]
    batch_size: 16
    collate:
      class_path: robofeed.collate.WindowCollator
      init_args:
        obs_steps: 1
        action_steps: 16

# ManiSkill, replayed with observations:  robofeed fit --config maniskill --data.root FILE_OR_DIR
data:
  class_path: robofeed.datamodules.ManiSkillDataModule
  init_args:
    root: data/maniskill
    keys: null  # such as {observation.state: [obs/agent/qpos, obs/extra/tcp_pose]}
    where: null  # such as success
    collate:
      class_path: robofeed.collate.WindowCollator
      init_args:
        obs_steps: 2
        action_steps: 16

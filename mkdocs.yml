site_name: robofeed
site_description: PyTorch Lightning DataModules that read robot-learning datasets in place
site_dir: build/manual
strict: true
use_directory_urls: false # so that the built pages also open from a disk

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/source]
          options:
            filters: ["!^_"]
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: false
            show_root_toc_entry: false
            show_source: false

nav:
  - index.md
  - tutorial.md
  - concepts.md
  - Guides:
      - guides/view.md
      - guides/choose.md
      - untidy.md
      - guides/models.md
      - guides/images.md
      - normalization.md
      - guides/mixtures.md
      - guides/vla.md
      - guides/deploy.md
      - guides/gpu.md
      - guides/resume.md
      - guides/scale.md
      - guides/export.md
      - guides/extend.md
      - migration.md
  - Formats:
      - LeRobot: formats/lerobot.md
      - ALOHA and ACT: formats/aloha.md
      - RLDS and Open X-Embodiment: formats/rlds.md
      - robomimic and LIBERO: formats/robomimic.md
      - Diffusion Policy and UMI: formats/zarr.md
      - MCAP and ROS 2: formats/mcap.md
      - Plain arrays: formats/arrays.md
      - Minari: formats/minari.md
      - D4RL and OGBench: formats/d4rl.md
      - ManiSkill: formats/maniskill.md
      - DPPO: formats/stitched.md
      - HMA and 1X: formats/memmap.md
      - DynaMo and your own dataset: formats/trajectory.md
  - Reference:
      - options.md
      - collators.md
      - cli.md
      - tools.md
      - performance.md
      - architecture.md
  - API:
      - api/datamodules.md
      - api/collate.md
      - api/transforms.md
      - api/pipeline.md
      - api/episodes.md

# The data recipe of DynaMo's policies on Push-T. Batches are (obs, actions, *others).
# Its windows elsewhere: block push (3, 1), kitchen and LIBERO (10, 1), Cube (5, 5).
data:
  class_path: robofeed.datamodules.TrajectoryDataModule
  init_args:
    root: data/pusht
    val_fraction: 0.1
    batch_size: 64
    encoder:  # embeds every frame once; put your pre-trained encoder here
      class_path: torchvision.models.resnet18
      dict_kwargs:
        num_classes: 512
    collate:
      class_path: robofeed.collate.SliceCollator
      init_args:
        window: 5
        action_window: 5
        vqbet_get_future_action_chunk: true  # false for a diffusion head

"""Small tensors on their way to a device."""

import torch


def sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A plain `to` would wait for all work that the device's current stream has before it."""
    if device.type != "cuda" or not tensor.is_cpu or not tensor.numel():
        return tensor.to(device)
    pinned = (tensor if all(tensor.stride()) else tensor.contiguous()).pin_memory()
    return pinned.to(device, non_blocking=True)

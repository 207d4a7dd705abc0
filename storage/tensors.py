"""A tensor's values as an array."""

import numpy as np
import torch


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """From any device, and from bfloat16, which NumPy lacks."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)

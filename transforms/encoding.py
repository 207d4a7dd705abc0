"""Running a user's encoder without leaving a trace on it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from ..episodes.errors import DatasetError
from ..storage.cache import digest
from ..storage.identity import tensor_facts


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        )
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def device_of(module: nn.Module) -> torch.device:
    first = next(chain(module.parameters(), module.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def weights_digest(encoder: nn.Module) -> str:
    """Processor files hold it, so it must stay as it is."""
    return digest(_state_facts(list(encoder.state_dict().values())))[:12]


def _state_facts(state: Any) -> Any:
    if isinstance(state, Mapping):
        return [[str(key), _state_facts(item)] for key, item in state.items()]
    if isinstance(state, list | tuple):
        return list(map(_state_facts, state))
    if state is None or isinstance(state, bool | int | float | str):
        return state
    return tensor_facts(state) if torch.is_tensor(state) else repr(state).partition(" at 0x")[0]


@contextmanager
def evaluating(encoder: nn.Module, device: torch.device) -> Iterator[None]:
    """Hold an encoder in eval mode on a device, then put back its place and each part's mode."""
    home, modes = device_of(encoder), {part: part.training for part in encoder.modules()}
    try:
        encoder.eval().to(device)
        yield
    finally:
        encoder.to(home)
        for part, training in modes.items():
            part.training = training


def encode(encoder: nn.Module, inputs: torch.Tensor, leading: int) -> torch.Tensor:
    """Embed inputs whose first `leading` axes are batch axes, and keep those. Gives float32."""
    flat = inputs.reshape(-1, *inputs.shape[leading:]).contiguous()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        output = encoder(flat)
    if not isinstance(output, torch.Tensor) or output.shape[:1] != flat.shape[:1]:
        found = tuple(output.shape) if isinstance(output, torch.Tensor) else type(output).__name__
        raise DatasetError(
            f"encoder: expected a tensor of {len(flat)} rows for the input {tuple(flat.shape)}, "
            f"found {found}. Wrap it in a module that returns the embedding alone."
        )
    output = output.float() if output.is_floating_point() else output
    return output.reshape(*inputs.shape[:leading], *output.shape[1:])

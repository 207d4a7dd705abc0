"""A user's encoder as a step, which leaves no trace on it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn

from ..episodes import LATENT, STATE, Feature
from ..episodes.errors import DatasetError, listing, mismatch
from ..storage.cache import digest
from ..storage.identity import identity, tensor_facts
from .flow import Flow, Step
from .storing import differs


def best_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    # Asking for the current one would start CUDA, which a later fork could not use.
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return torch.device("cuda", own_gpu(current, torch.cuda.device_count()))


def own_gpu(current: int, count: int) -> int:
    """The one that the process has made current, or else that of its rank on this node."""
    return current or int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0))) % count


def device_of(module: nn.Module) -> torch.device:
    first = next(chain(module.parameters(), module.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def weights_digest(encoder: nn.Module) -> str:
    """Processor files hold it, so it must stay as it is."""
    return digest(_state_facts(list(encoder.state_dict().values())))[:12]


def glance_at(encoder: nn.Module) -> list[Any]:
    """Spares most looks at all weights. Torch counts a tensor's edits, but not those to its `data`."""
    tensors = filter(torch.is_tensor, encoder.state_dict().values())
    return [(t.is_inference() or t._version, tensor_facts(t.flatten()[:8])) for t in tensors]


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


def encoder_record(encoder: nn.Module) -> dict[str, Any]:
    """What tells it from another, as plain data."""
    own = identity(encoder)
    described = {"class": type(encoder).__name__, "weights": weights_digest(encoder)}
    return described | {"identity": own and list(own)}


def encoder_input(features: Mapping[str, Feature], cameras: Sequence[str]) -> list[str]:
    return list(cameras) or [LATENT if LATENT in features else STATE]


@dataclass(frozen=True)
class Embed(Step):
    """Adds the latent, and replaces the goal. Loaders read the same from the cache.

    Attributes:
        inputs: For each feature that it gives, those that it embeds.
        stacks: Whether cameras get an axis of their own.
    """

    encoder: nn.Module
    features: Mapping[str, Feature]
    inputs: Mapping[str, list[str]]
    stacks: bool

    def forward(self, flow: Flow) -> None:
        device = device_of(self.encoder)
        for name, sources in self.inputs.items():
            if not (given := [source for source in sources if source in flow.values]):
                continue
            if given != sources:
                fix = "Give them all, with the same leading axes."
                raise mismatch("Processor", "encoder", listing(sources), listing(given), fix)
            parts, feature = [flow.values[source] for source in given], self.features[given[0]]
            values = torch.stack(parts, 2) if self.stacks and name == LATENT else parts[0]
            leading = values.ndim - (3 if feature.is_image else len(feature.shape))
            with evaluating(self.encoder, device):
                flow.add(name, encode(self.encoder, values.to(device), leading).cpu(), given[0])


def embed_step(
    stored: Mapping[str, Any] | None,
    encoder: nn.Module | None,
    features: Mapping[str, Feature],
    cameras: Sequence[str],
    check: bool,
) -> Embed | None:
    """The step that a processor's settings describe, if `encoder` is the one that they record."""
    given = None if encoder is None else encoder_record(encoder)
    if (stored is None) != (given is None) or (
        check and stored and given and differs(stored, given)
    ):
        expected, found = (
            e and f"a {e['class']} with weights {e['weights']}" for e in (stored, given)
        )
        found = "one with other code or settings" if found == expected else found
        fix = "Pass the encoder that the DataModule had, if any, as `encoder`, or set check=False."
        raise mismatch("Processor", "encoder", expected, found, fix)
    if stored is None or encoder is None:
        return None
    inputs = {LATENT: encoder_input(features, cameras)}
    inputs |= {stored["goal"]: [stored["goal"]]} if stored["goal"] else {}
    stacks = bool(cameras) and stored["stacks_cameras"]
    return Embed(frozenset(inputs), encoder, features, inputs, stacks)

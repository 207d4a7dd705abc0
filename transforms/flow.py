"""What passes along the chain, and what each of its steps promises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ..episodes import Draws


@dataclass(slots=True)
class Flow:
    """A batch on its way. A feature may be in it more than once, as a state and a next state are.

    Attributes:
        values: Tensors of (batch, steps, ...), or arrays of text. Images end in (3, height, width).
        names: The feature under each key.
        draws: The source of all random choices.
        current: For a key and a feature's name, that feature as stored, at each sample's anchor.
        fills: For some keys, a (batch, steps) mask of padding, and the raw value to put there.
        born_of: For each key that a step has added, the key whose batch and steps it has.
    """

    values: dict[Any, Any]
    names: dict[Any, str]
    draws: Draws
    current: Callable[[Any, str], Any]
    fills: dict[Any, tuple[torch.Tensor, float]] = field(default_factory=dict)
    born_of: dict[Any, Any] = field(default_factory=dict)

    def add(self, name: str, values: torch.Tensor, parent: Any) -> None:
        self.values[name], self.names[name] = values, name
        self.born_of[name] = self.born_of.get(parent, parent)


@dataclass(frozen=True)
class Step(ABC):
    """Changes the features that it `touches`, wherever a flow holds them."""

    touches: frozenset[str]

    @property
    def runs(self) -> tuple[Any, ...]:
        """The user's transforms that it calls."""
        return ()

    @abstractmethod
    def forward(self, flow: Flow) -> None: ...

    def backward(self, flow: Flow) -> None:  # noqa: B027
        """Take a prediction back. Steps on images have nothing to undo."""

    def within(self, flow: Flow) -> Iterator[tuple[Any, str]]:
        """The key and name of each feature that it is to change."""
        return ((key, name) for key, name in flow.names.items() if name in self.touches)

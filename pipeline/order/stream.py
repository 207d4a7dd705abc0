"""The training stream: an endless order of samples, and how far training has come in it."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...episodes.draws import seeded, shuffled_in_piles

MOST_SHUFFLED_WHOLE = 2**21


class Pass(Protocol):
    """The sample at each place of one pass: an array, or something that works it out."""

    def __getitem__(self, places: np.ndarray, /) -> np.ndarray: ...


class Order(Protocol):
    """The samples of each pass over the data. Every pass is equally long."""

    @property
    def keeps_batches_apart(self) -> bool:
        """Whether the order makes sense only if it is cut at multiples of the batch size."""
        ...

    def __len__(self) -> int: ...

    def of_pass(self, number: int, batch_size: int) -> np.ndarray:
        """Sample indices, to be cut into batches of `batch_size` over all ranks."""
        ...


@dataclass(frozen=True)
class Shuffled:
    """Every sample once in each pass."""

    size: int
    seed: int
    keeps_batches_apart = False

    def __len__(self) -> int:
        return self.size

    def of_pass(self, number: int, batch_size: int = 1) -> np.ndarray:
        generator = seeded(self.seed, "order", number)
        if self.size > MOST_SHUFFLED_WHOLE:
            return shuffled_in_piles(self.size, generator)
        return generator.permutation(self.size)


class Mark(NamedTuple):
    """A place in the stream: the batches trained so far, and the number of the next sample."""

    batches: int = 0
    sample: int = 0


class Layout(NamedTuple):
    """What a run settles about its order as it starts, and keeps when it is resumed.

    Attributes:
        is_lazy: Whether a large order is worked out as it is read. The first release's were not.
        lanes: Under a `shuffle_window`, the number of nodes that the episodes are dealt to.
    """

    is_lazy: bool = True
    lanes: int | None = None


class Pace(NamedTuple):
    """How the stream is cut. What is left of a pass after its last whole batch is dropped."""

    pass_size: int
    batch_size: int
    is_aligned: bool = False

    def advance(self, mark: Mark, batches: int) -> Mark:
        passes, offset = divmod(mark.sample, self.pass_size)
        skipped = -offset % self.batch_size if self.is_aligned else 0
        left = max(0, (self.pass_size - offset - skipped) // self.batch_size)
        if batches < left:
            return Mark(mark.batches + batches, mark.sample + skipped + batches * self.batch_size)
        whole, rest = divmod(batches - left, self.pass_size // self.batch_size)
        sample = (passes + 1 + whole) * self.pass_size + rest * self.batch_size
        return Mark(mark.batches + batches, sample)


class Progress:
    """Where the stream goes on.

    A Trainer's `counter` of trained batches decides, since a loader runs ahead of training and
    Lightning restores a loader's own state only from some checkpoints. Without a Trainer, the
    count of delivered batches does, and also where `steps_take_several` batches each.
    """

    latest_feed: Callable[[], Any] | None = None
    """A weak reference to the last of the feeds that have taken it over."""

    def __init__(self) -> None:
        self._begun = 0
        self.restore(Mark(), Layout())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"latest_feed": None}

    def restore(self, mark: Mark, layout: Layout) -> None:
        self._restored = self._start = mark
        self.layout, self._first_layout = layout, Layout() if mark.batches else layout
        self.batches_delivered, self._oldest = 0, self._begun + 1
        self._begun_before_restoring = self._begun
        self.counter: Any = None
        self.steps_take_several = False
        self._pace: Pace | None = None

    def go_on_with(self, pass_size: int, starts_pass: bool) -> None:
        """After a change of the data. A new pass gives each of its samples once."""
        mark = self.now
        if starts_pass or (self._pace and self._pace.pass_size != pass_size):
            mark = Mark(mark.batches, -(-mark.sample // pass_size) * pass_size)
            self._oldest = self._begun + 1
        self._restored, self._start, self._pace, self.batches_delivered = Mark(), mark, None, 0

    def begin(self, pace: Pace, lanes: int | None = None) -> Mark:
        """Start an iteration. `lanes` counts only if the run has none yet."""
        self._pace = self._pace or pace
        self._start = pace.advance(self.now, 0)
        self._pace, self.batches_delivered = pace, 0
        # A run that starts afresh, as in fine-tuning, owes nothing to the one before.
        layout = self.layout if self._start.batches else self._first_layout
        self.layout = layout._replace(lanes=lanes and (layout.lanes or lanes))
        return self._start

    def follow(self, trainer: Any, is_bare: bool) -> None:
        """Go by a Trainer's counter, if there is one."""
        step = trainer and inspect.signature(trainer.lightning_module.training_step)
        self.steps_take_several = bool(step and "dataloader_iter" in step.parameters)
        # A bare loader has saved its count of batches, which is not one of steps.
        is_counted = trainer and not (is_bare and self.steps_take_several)
        self.counter = trainer.fit_loop.epoch_loop.batch_progress if is_counted else None

    def renumber(self, trained: int) -> None:
        """Give the start a Trainer's count of batches, by which a resumed run will look for it."""
        self._start = self._start._replace(batches=trained)

    def reporter(self, length: int) -> Callable[[int], None]:
        """Takes the count of the iteration just begun, until a later one has reached its `length`.

        Of two that overlap, the shorter is a look, and moves nothing.
        """
        self._begun += 1
        number, start, pace = self._begun, self._start, self._pace

        def report(delivered: int) -> None:
            is_ahead = start is self._start or delivered > self.batches_delivered
            if number >= self._oldest and is_ahead:
                self._start, self._pace, self.batches_delivered = start, pace, delivered
                self._oldest = number if delivered == length else self._oldest
            elif number <= self._begun_before_restoring and delivered < length:
                found = (
                    "A state was loaded during this iteration, which goes on from its old place."
                )
                warnings.warn(f"{found} Iterate over the loader anew.", stacklevel=2)

        return report

    @property
    def delivered(self) -> Mark:
        if self._pace is None or not self.batches_delivered:
            return self._start
        return self._pace.advance(self._start, self.batches_delivered)

    @property
    def resumes(self) -> bool:
        """Whether the next iteration is the first one after a restored place."""
        return self._restored.batches > 0 and self.now is self._restored

    @property
    def now(self) -> Mark:
        if self.counter is None:
            return self.delivered
        trained = self.counter.total.processed
        for known in (self.delivered, self._restored):
            if known.batches == trained:
                return known
        steps = trained - self._start.batches
        # One batch more than there are steps may be that of a step that is still under way.
        if self.steps_take_several and 0 < min(2, steps) <= self.batches_delivered - steps:
            return Mark(trained, self.delivered.sample)
        # A Trainer that is behind us started afresh, as in fine-tuning.
        start = self._start if self._start.batches <= trained else Mark()
        return self._pace.advance(start, trained - start.batches) if self._pace else start

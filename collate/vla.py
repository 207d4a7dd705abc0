"""What the collators of vision-language-action models share."""

from ..episodes import ACTION, STATE, TASK, Window
from ..episodes.errors import mismatch
from ..storage import EpisodeStore
from .base import ResamplingCollator


class VlaCollator(ResamplingCollator):
    """The current state, frames and instruction, and a chunk of actions."""

    action_steps: int

    def _windows(self, data: EpisodeStore) -> dict[str, Window]:
        if TASK not in data.features:
            fix = "Set `default_task`, or name its array in `keys`."
            raise mismatch(data.where, type(self).__name__, "an instruction", "none", fix)
        chunk = self._stored_steps(range(self.action_steps), data)
        return {STATE: Window(STATE), ACTION: Window(ACTION, chunk), TASK: Window(TASK)}

"""The windows of Diffusion Policy and robomimic, which all features share."""

from ..episodes import AnchorRanges, DatasetError
from ..episodes.errors import check_at_least
from ..storage import EpisodeStore
from .window import WindowCollator


class HorizonCollator(WindowCollator):
    """`WindowCollator`'s dict, with one window for observations and actions alike.

    Windows start from `pad_before` steps before an episode until they end `pad_after` steps after
    it. `frame_index` is the step at row `pad_before`.

    Args:
        horizon: Steps in a window. robomimic's is frame_stack - 1 + seq_length.
        pad_before: Diffusion Policy's n_obs_steps - 1, or robomimic's frame_stack - 1.
        pad_after: Diffusion Policy's n_action_steps - 1, or robomimic's seq_length - 1.
        obs_steps: Read only the first so many observations. Default: all.
        features: Further features.
    """

    def __init__(
        self,
        horizon: int = 16,
        pad_before: int = 0,
        pad_after: int = 0,
        obs_steps: int | None = None,
        features: list[str] | None = None,
    ) -> None:
        check_at_least(1, horizon=horizon)
        check_at_least(0, pad_before=pad_before, pad_after=pad_after)
        if pad_before + pad_after >= horizon or (obs_steps or 0) > horizon:
            raise DatasetError(
                f"Expected pad_before + pad_after under the horizon of {horizon} and obs_steps within "
                f"it, found {pad_before} + {pad_after} and {obs_steps}."
            )
        super().__init__(horizon if obs_steps is None else obs_steps, horizon, features=features)
        self.horizon, self.pad_before, self.pad_after = horizon, pad_before, pad_after

    def anchors(self, data: EpisodeStore) -> AnchorRanges:
        return AnchorRanges(0, data.lengths - self.horizon + self.pad_before + self.pad_after + 1)

    def _steps_of(self, follows_actions: bool) -> range:
        return range(
            -self.pad_before,
            (self.horizon if follows_actions else self.obs_steps) - self.pad_before,
        )

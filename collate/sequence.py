"""DPPO's batches: action chunks with a history of observations, and transitions."""

import logging
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange

from ..episodes import ACTION, DONE, REWARD, STATE, AnchorRanges, DatasetError, Window, history
from ..episodes.errors import check_at_least, mismatch
from ..storage import EpisodeStore
from .base import Collator, Samples, required_cameras

log = logging.getLogger(__name__)

_RETURNS = "reward_to_go"


class Batch(NamedTuple):
    actions: torch.Tensor
    conditions: dict[str, torch.Tensor]


class Transition(NamedTuple):
    actions: torch.Tensor
    conditions: dict[str, torch.Tensor]
    rewards: torch.Tensor
    dones: torch.Tensor


class TransitionWithReturn(NamedTuple):
    actions: torch.Tensor
    conditions: dict[str, torch.Tensor]
    rewards: torch.Tensor
    dones: torch.Tensor
    reward_to_gos: torch.Tensor


class SequenceCollator(Collator):
    """`Batch(actions, conditions)`, with only whole chunks. A history repeats the first step.

    `actions` is (batch, horizon_steps, action). `conditions["state"]` is (batch, cond_steps,
    state), and `conditions["rgb"]` is (batch, img_cond_steps, 3 x cameras, height, width).

    Args:
        horizon_steps: How many actions.
        cond_steps: How many states, ending at the chunk's first step.
        img_cond_steps: Likewise for images.
        use_img: Whether to give images.
    """

    image_dtype = "uint8"
    use_state = True

    def __init__(
        self,
        horizon_steps: int = 64,
        cond_steps: int = 1,
        img_cond_steps: int = 1,
        use_img: bool = False,
    ) -> None:
        check_at_least(
            1, horizon_steps=horizon_steps, cond_steps=cond_steps, img_cond_steps=img_cond_steps
        )
        self.horizon_steps = horizon_steps
        self.cond_steps = cond_steps
        self.img_cond_steps = img_cond_steps
        self.use_img = use_img

    def windows(self, data: EpisodeStore) -> dict[str, Window]:
        return {"actions": Window(ACTION, range(self.horizon_steps)), **self._observed(data, "", 0)}

    def anchors(self, data: EpisodeStore) -> AnchorRanges:
        return AnchorRanges.without_padding(data.lengths, range(self.horizon_steps))

    def layout(self, samples: Samples) -> tuple[object, ...]:
        return Batch(samples["actions"], self._conditions(samples, ""))

    def _observed(self, data: EpisodeStore, prefix: str, ahead: int) -> dict[str, Window]:
        def window(feature: str | list[str], steps: int) -> Window:
            return Window(feature, [ahead + o for o in history(steps)], reaches_final=ahead > 0)

        windows = {f"{prefix}state": window(STATE, self.cond_steps)} if self.use_state else {}
        if self.use_img:
            windows[f"{prefix}rgb"] = window(required_cameras(data, self), self.img_cond_steps)
        return windows

    def _conditions(self, samples: Samples, prefix: str) -> dict[str, torch.Tensor]:
        conditions = {f"{prefix}state": samples[f"{prefix}state"]} if self.use_state else {}
        if self.use_img:
            images = samples[f"{prefix}rgb"]
            conditions[f"{prefix}rgb"] = rearrange(images, "b t camera c h w -> b t (camera c) h w")
        return conditions


class TransitionCollator(SequenceCollator):
    """`Transition(actions, conditions, rewards, dones)`, for Q-learning over chunks.

    `conditions` also has `next_state` and `next_rgb`: the histories one chunk later, held to the
    episode. `rewards` and `dones` are (batch, 1) float32, and a chunk is done if any of its steps
    is. A timeout is not done. Where the observation after the last action is stored, it is the
    last chunk's next state. Elsewhere, an episode whose last step is not done loses that chunk.

    Args:
        horizon_steps: How many actions.
        cond_steps: How many states, ending at the chunk's first step.
        img_cond_steps: Likewise for images.
        use_img: Whether to give images.
        discount_factor: For returns and for `chunk_reward`.
        get_mc_return: Give a `TransitionWithReturn`, whose `reward_to_gos` is (batch, 1).
        chunk_reward: Give the chunk's discounted sum of rewards, not DPPO's first reward alone.
        use_state: Whether to give states. Data that has only images needs False.
        use_reward: If False, give a `Batch(actions, conditions)` of the chunks whose next
            observation is stored, as goal-conditioned learners take them.
    """

    newer_options = ("use_state", "use_reward")
    use_reward = True

    def __init__(
        self,
        horizon_steps: int = 64,
        cond_steps: int = 1,
        img_cond_steps: int = 1,
        use_img: bool = False,
        discount_factor: float = 1.0,
        get_mc_return: bool = False,
        chunk_reward: bool = False,
        use_state: bool = True,
        use_reward: bool = True,
    ) -> None:
        super().__init__(horizon_steps, cond_steps, img_cond_steps, use_img)
        if not 0 <= discount_factor <= 1:
            raise DatasetError(f"discount_factor: expected 0 to 1, found {discount_factor}.")
        self.discount_factor = discount_factor
        self.get_mc_return = get_mc_return
        self.chunk_reward = chunk_reward
        if not (use_state or use_img):
            raise DatasetError("use_state=False: expected `use_img` with it, found no observation.")
        if not use_reward and (get_mc_return or chunk_reward):
            raise DatasetError("use_reward=False: expected no `get_mc_return` or `chunk_reward`.")
        # Only what is set, so that the first release's checkpoints still know this collator.
        if not use_state:
            self.use_state = False
        if not use_reward:
            self.use_reward = False

    def windows(self, data: EpisodeStore) -> dict[str, Window]:
        outcomes = self._outcomes(data) if self.use_reward else {}
        if self.use_state and data.cameras:
            fix = "For images alone, set use_img=True and use_state=False."
            data.feature(STATE, type(self).__name__, fix)
        return super().windows(data) | self._observed(data, "next_", self.horizon_steps) | outcomes

    def anchors(self, data: EpisodeStore) -> AnchorRanges:
        observed = [STATE] * self.use_state + data.cameras * self.use_img
        keeps_last = data.have_final(observed) | (self.use_reward and _end_done(data))
        return AnchorRanges(0, data.lengths - self.horizon_steps + keeps_last)

    def derive(self, data: EpisodeStore) -> dict[str, np.ndarray]:
        if not self.get_mc_return:
            return {}
        rewards = np.concatenate([values.ravel() for *_, values in data.blocks(REWARD)])
        return {_RETURNS: _returns(rewards.astype(np.float32), data.lengths, self.discount_factor)}

    def layout(self, samples: Samples) -> tuple[object, ...]:
        actions = samples["actions"]
        conditions = self._conditions(samples, "") | self._conditions(samples, "next_")
        if not self.use_reward:
            return Batch(actions, conditions)
        rewards = _as_columns(samples["rewards"])
        if self.chunk_reward:
            discounts = self.discount_factor ** torch.arange(
                self.horizon_steps, device=rewards.device
            )
            rewards = (rewards * discounts).sum(dim=1, keepdim=True)
        if "dones" in samples.values:
            dones = _as_columns(samples["dones"].any(dim=1, keepdim=True))
        else:
            dones = torch.zeros_like(rewards)
        if self.get_mc_return:
            return TransitionWithReturn(actions, conditions, rewards, dones, samples[_RETURNS])
        return Transition(actions, conditions, rewards, dones)

    def _outcomes(self, data: EpisodeStore) -> dict[str, Window]:
        fix = "For transitions without rewards, set use_reward=False."
        data.feature(REWARD, type(self).__name__, fix)
        for name in filter(data.features.__contains__, (REWARD, DONE)):
            if (feature := data.features[name]).size != 1:
                fix = "Name another array in `keys`."
                raise mismatch(data.where, repr(name), "one number a step", feature, fix)
        chunk = range(self.horizon_steps)
        windows = {"rewards": Window(REWARD, chunk if self.chunk_reward else [0])}
        windows |= {"dones": Window(DONE, chunk)} if DONE in data.features else {}
        return windows | ({_RETURNS: Window(_RETURNS)} if self.get_mc_return else {})


def _end_done(data: EpisodeStore) -> np.ndarray:
    """For each episode, whether its last step is done, and so needs no next observation."""
    if DONE not in data.features:
        log.warning("%s has no %r, so every episode counts as cut off.", data.where, DONE)
        return np.zeros(len(data.ids), bool)
    return data.gather(DONE, np.arange(len(data.ids)), data.lengths[:, None] - 1).ravel() != 0


def _as_columns(values: torch.Tensor) -> torch.Tensor:
    return (values if values.ndim == 2 else values.flatten(1)).float()


def _returns(rewards: np.ndarray, lengths: np.ndarray, discount: float) -> np.ndarray:
    """Discounted rewards to each episode's end, walking back through all episodes at once."""
    longest_first = np.argsort(-lengths)
    last_rows, negated = np.cumsum(lengths)[longest_first] - 1, -lengths[longest_first]
    returns = rewards.copy()
    for back in range(1, lengths.max()):
        rows = last_rows[: negated.searchsorted(-back)] - back
        returns[rows] += np.float32(discount) * returns[rows + 1]
    return returns

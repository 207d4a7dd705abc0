import fakes
import numpy as np
import pytest
import torch
from helpers import anchors, everything
from hypothesis import given
from hypothesis import strategies as st

from robofeed.collate import ActCollator, AnchorRanges, Collator, Window, WindowCollator
from robofeed.datamodules import AlohaDataModule
from robofeed.episodes import ACTION, STATE, DatasetError


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_aloha(
        tmp_path_factory.mktemp("aloha"), fakes.episodes([5, 1, 9, 3], cameras=1)
    )


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=8),
    st.lists(st.integers(-6, 6), min_size=1, max_size=4),
    st.sets(st.integers(0, 7)),
)
def test_anchor_ranges_equal_a_plain_enumeration(lengths, offsets, kept):
    expected = [
        (e, t)
        for e, length in enumerate(lengths)
        for t in range(length)
        if e in kept and all(0 <= t + offset < length for offset in offsets)
    ]
    ranges = AnchorRanges.without_padding(np.array(lengths), offsets).of(np.array(list(kept)))
    assert list(zip(*ranges.locate(np.arange(len(ranges))), strict=True)) == expected


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 3), st.integers(-3, 3), st.booleans())
def test_window_collator_equals_a_slow_oracle(root, obs_steps, action_steps, stride, offset, pad):
    collate = WindowCollator(obs_steps, action_steps, stride, offset, pad)
    module = AlohaDataModule(root, collate=collate, cameras=[], normalize={}, batch_size=1)
    expected = []
    for e, length in enumerate([5, 1, 9, 3]):
        for t in range(length):
            past = [t - back * stride for back in reversed(range(obs_steps))]
            future = [t + offset + ahead * stride for ahead in range(action_steps)]
            held = [min(max(step, 0), length - 1) for step in past + future]
            if pad or held == past + future:
                expected.append(
                    (e, t, held, [a != b for a, b in zip(held, past + future, strict=True)])
                )
    found = [
        (
            *anchors(batch)[0],
            batch[STATE][0, :, 1].tolist() + (batch[ACTION][0, :, 1] - 0.5).tolist(),
            batch[f"{STATE}_is_pad"][0].tolist() + batch["action_is_pad"][0].tolist(),
        )
        for batch in module.predict_dataloader()
    ]
    assert found == expected


def test_short_episodes_are_counted_and_no_sample_at_all_is_an_error(root, caplog):
    AlohaDataModule(root, collate=WindowCollator(action_steps=4, pad=False)).setup("fit")
    assert "2 episodes are too short" in caplog.text
    with pytest.raises(DatasetError, match="longest training episode has 9 steps"):
        AlohaDataModule(
            root, collate=WindowCollator(action_steps=10, pad=False), val_fraction=0
        ).setup("fit")


def test_a_feature_that_is_asked_for_and_absent_is_named(root):
    with pytest.raises(DatasetError, match="WindowCollator needs the feature 'next.reward'"):
        AlohaDataModule(root, collate=WindowCollator(features=["next.reward"])).setup("fit")


def test_act_collator_without_cameras(root):
    images, qpos, actions, is_pad = next(
        iter(AlohaDataModule(root, collate=ActCollator(4), cameras=[]).predict_dataloader())
    )
    assert [tuple(t.shape) for t in (images, qpos, actions, is_pad)] == [
        (18, 0, 3, 0, 0),
        (18, 3),
        (18, 4, 2),
        (18, 4),
    ]


class Hindsight(Collator):
    """Uses every hook: a random later step, a derived feature, a fill and a choice of anchors."""

    def anchors(self, data):
        return AnchorRanges(1, data.lengths)

    def derive(self, data):
        return {"left": np.concatenate([np.arange(length)[::-1] for length in data.lengths])}

    def windows(self, data):
        return {"goal": Window(STATE, origin=self.later), "left": Window("left", [0, 1], fill=-1)}

    def later(self, anchors):
        room = anchors.lengths - anchors.steps
        return anchors.steps + (anchors.draws.uniform("goal") * room).astype(int)

    def layout(self, samples):
        return torch.tensor(samples.anchors.steps), samples["goal"][:, 0, 1], samples["left"]


def test_a_users_collator_can_draw_derive_and_fill(root):
    steps, goals, left = everything(AlohaDataModule(root, collate=Hindsight()).predict_dataloader())
    assert steps.tolist() == [*range(1, 5), *range(1, 9), 1, 2]
    assert left[:4].tolist() == [[3, 2], [2, 1], [1, 0], [0, -1]]
    assert ((goals >= steps) & (goals <= steps + left[:, 0])).all() and (goals > steps).any()
    in_threes = everything(
        AlohaDataModule(root, collate=Hindsight(), batch_size=3).predict_dataloader()
    )
    assert in_threes[1].equal(goals)

"""Fake episodes as an RL environment records them, and the transitions that they must give."""

from typing import NamedTuple

import fakes
import numpy as np
from helpers import all_samples, pixels

from robofeed.collate import TransitionCollator


class Rollout(NamedTuple):
    """States and frames have one row more than the rest."""

    states: np.ndarray
    frames: list[np.ndarray]
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def rollouts(data=None):
    """Even episodes end done, and odd ones by a timeout. A reward tells its episode and step."""
    found = []
    for e, own in enumerate(data or fakes.episodes()):
        steps, end = np.arange(len(own)), len(own)
        frames = [
            np.concatenate([f, fakes.frame(e, end, camera, f.shape[1:3])[None]])
            for camera, f in enumerate(own.frames)
        ]
        states, is_last = np.vstack([own.states, fakes.state(e, end)]), steps == end - 1
        flags = is_last & (e % 2 == 0), is_last & (e % 2 == 1)
        found.append(Rollout(states, frames, own.actions, e + steps / 16, *flags))
    return found


def transitions(name, root, use_img=False, **options):
    return all_samples(name, root, collate=TransitionCollator(1, use_img=use_img), **options)


def steps_of(batch):
    """(episode, step, next episode, next step, done) of each transition."""
    now, later = (batch.conditions[key][:, 0, :2] for key in ("state", "next_state"))
    return list(map(tuple, np.hstack([now, later, batch.dones]).astype(int).tolist()))


class TransitionContract:
    """For a format whose writer stores `rollouts`."""

    def test_every_step_is_a_transition_and_a_timeout_is_not_done(self, root):
        batch, ends = transitions(self.name, root, use_img=True), np.array(fakes.LENGTHS) - 1
        expected = [(e, t, e, t + 1, t == ends[e] and e % 2 == 0) for e, t in fakes.ALL_ANCHORS]
        assert steps_of(batch) == expected
        assert batch.rewards.ravel().tolist() == [e + t / 16 for e, t in fakes.ALL_ANCHORS]
        later = pixels(batch.conditions["next_rgb"][:, 0, 3:])
        assert (later == [fakes.frame(e, t + 1, 1) for e, t in fakes.ALL_ANCHORS]).all()
        module = self.module(root)
        for episode, name in ((0, "next.done"), (1, "next.truncated")):
            own = module.episode(module.episodes[episode])
            assert np.flatnonzero(own[name]).tolist() == [ends[episode]]
            assert own["next.done"].sum() + own["next.truncated"].sum() == 1

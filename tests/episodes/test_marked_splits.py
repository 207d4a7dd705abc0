"""Properties of splits by group, stratum, fold and hash, and of weighted draws."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from robofeed.episodes import Episode
from robofeed.episodes.selection import Entry
from robofeed.episodes.split_units import Marks
from robofeed.episodes.splits import Splitter, held_out
from robofeed.pipeline.order.chances import Chances


def sides(splitter, names, **marks):
    entries = [Entry(n, None, None, Episode(n, Path(), 1, {})) for n in map(str, names)]
    split = splitter.split(entries, "data", marks=Marks(**marks))
    assert sorted(np.concatenate(list(split.values()))) == list(range(len(entries)))
    return [next(s for s, own in split.items() if e in own) for e in range(len(entries))]


VALUES = st.lists(st.integers(0, 5), min_size=2, max_size=40).filter(lambda v: len(set(v)) > 1)
SHARES, SEEDS = st.sampled_from([0.1, 0.25, 0.4]), st.integers(0, 99)


@given(VALUES, SHARES, SHARES, SEEDS)
def test_a_group_is_on_one_side_and_some_train(groups, val, test, seed):
    found = sides(Splitter(val, test, seed), range(len(groups)), groups=groups)
    assert len(set(zip(groups, found, strict=True))) == len(set(groups))
    assert {"train", "val"} <= set(found)
    miss = abs(found.count("val") - held_out(len(groups), val))
    assert miss <= max(Counter(groups).values())


@given(VALUES, SHARES, SHARES, SEEDS)
def test_each_value_gets_its_share_and_keeps_a_training_episode(strata, val, test, seed):
    found = sides(Splitter(val, test, seed), range(len(strata)), strata=strata)
    counts = Counter(zip(strata, found, strict=True))
    for value, size in Counter(strata).items():
        assert abs(counts[value, "val"] - val * size) < 1
        assert counts[value, "train"] > 0
    without_test = sides(Splitter(val, None, seed), range(len(strata)), strata=strata)
    assert [side == "val" for side in found] == [side == "val" for side in without_test]


@given(VALUES, st.sampled_from(["random", "hash"]), st.sampled_from(["", "groups"]), SEEDS)
def test_folds_share_out_all_but_one_test_set(values, method, marked, seed):
    marks = {marked: values} if marked else {}
    whole = sides(Splitter(0, 0.2, seed, method), range(len(values)), **marks)
    units = values if marked else range(len(values))
    assume(len({unit for unit, side in zip(units, whole, strict=True) if side == "train"}) > 1)
    folds = [
        sides(Splitter(None, 0.2, seed, method, (k, 2)), range(len(values)), **marks)
        for k in (0, 1)
    ]
    assert {tuple(sorted(own)) for own in zip(*folds, strict=True)} <= {
        ("train", "val"),
        ("test", "test"),
    }


@given(st.sets(st.integers(0, 60), min_size=2), SEEDS)
def test_a_hash_gives_an_episode_its_side_whichever_others_there_are(names, seed):
    splitter = Splitter(0.3, 0.2, seed, "hash")
    whole = sides(splitter, range(61))
    assert sides(splitter, sorted(names)) == [whole[name] for name in sorted(names)]


def test_a_hash_gives_the_shares_and_is_the_same_in_every_release():
    found = sides(Splitter(0.2, 0.1, 42, "hash"), range(2000))
    assert (found.count("val"), found.count("test")) == pytest.approx((400, 200), abs=45)
    assert "".join(side[:2] for side in found[:10]) == "trvatrtrtrtrtrtrtrtr"


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4), st.integers(0, 2)), min_size=1), SEEDS
)
def test_each_sample_and_value_is_within_one_of_its_expected_count(episodes, seed):
    counts, weights, values = np.array(episodes).T
    chances = Chances(counts, weights.astype(float), 0 * values).balanced(values.tolist())
    drawn = np.bincount(chances.draw(100, np.random.default_rng(seed)), minlength=counts.sum())
    for value in set(values):
        own = (values == value).repeat(counts)
        expected = weights.repeat(counts)[own] / (weights * counts)[values == value].sum()
        assert abs(drawn[own].sum() - 100 / len(set(values))) <= 1
        assert (abs(drawn[own] - expected * 100 / len(set(values))) <= 1).all()

"""Orders that are worked out as they are read: large ones, and those with a `shuffle_window`."""

import tracemalloc
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robofeed.pipeline.order.chances import Chances
from robofeed.pipeline.order.interleaving import Interleaving
from robofeed.pipeline.order.lazy_order import LazyOrder
from robofeed.pipeline.order.permutation import Permutation
from robofeed.pipeline.order.samplers import TrainSampler
from robofeed.pipeline.order.stream import Layout, Mark, Shuffled

LENGTHS = st.lists(st.integers(0, 20), max_size=24).map(lambda more: np.array([8, *more]))
EPISODE = st.tuples(st.integers(0, 12), st.integers(0, 4), st.integers(0, 2))
DATASETS = st.lists(st.tuples(st.lists(EPISODE, max_size=9), st.integers(0, 5)), max_size=3)
# Checkpoints count in these orders.
PINNED = {
    ("plain", None): [65060876, 46753020, 26285819],
    ("weighted", None): [14568, 97878, 86298],
    ("mixed", None): [1689266, 3627976, 17791528],
    ("apart", None): [23480302, 6825895, 1904550],
    ("plain", 256): [53446571, 69674572, 93919121],
    ("weighted", 256): [34439466, 92831, 24276143],
    ("mixed", 256): [3099020, 56369589, 83493819],
    ("apart", 256): [4401205, 1520766, 2950403],
}


def rng(seed=0):
    return np.random.default_rng(seed)


def plain(lengths, window=None, seed=0):
    return LazyOrder([Chances.even(np.array(lengths))], [1], seed, window)


def whole_pass(order, number=0, batch=1, lanes=1):
    size = len(order) - len(order) % batch * order.keeps_batches_apart
    return order.of_pass(number, batch, lanes)[np.arange(size)]


def episodes_of(order, samples):
    return (
        np.concatenate([d.counts for d in order.datasets]).cumsum().searchsorted(samples, "right")
    )


def most_open(episodes):
    """The most episodes that are between their first and their last sample at one time."""
    firsts = np.unique(episodes, return_index=True)[1]
    lasts = len(episodes) - 1 - np.unique(episodes[::-1], return_index=True)[1]
    return max((((firsts <= at) & (at <= lasts)).sum() for at in firsts), default=0)


def sampler(order, batch, rank=0, ranks=1, lanes=1, start=Mark(), length=None):  # noqa: B008
    own = TrainSampler(Shuffled(len(order), 0), batch, lambda: (rank, ranks), length, order)
    own.start, own.layout = own.pace.advance(start, 0), Layout(lanes=lanes)
    return own


def chi_squared(counts):
    counts = np.array(list(counts), float)
    return ((counts - counts.mean()) ** 2).sum() / counts.mean()


@given(st.lists(st.integers(1, 700), min_size=1, max_size=4), st.integers(0, 99))
def test_a_permutation_keeps_each_number_in_its_run_however_it_is_read(sizes, seed):
    edges = np.cumsum([0, *sizes])
    permutation = Permutation.within(edges, rng(seed))
    whole = permutation[np.arange(edges[-1])]
    for start, stop in pairwise(edges):
        assert sorted(whole[start:stop]) == list(range(start, stop))
        assert permutation[np.arange(start, stop)].tolist() == whole[start:stop].tolist()


def test_all_orders_of_a_few_numbers_are_equally_likely():
    orders = Permutation.within(np.arange(0, 60_001, 5), rng())[np.arange(60_000)] % 5
    counts = Counter(map(tuple, orders.reshape(-1, 5).tolist()))
    # Here and below, the bound is what chance exceeds once in a thousand times.
    assert len(counts) == 120 and chi_squared(counts.values()) < 173


@pytest.mark.parametrize("stride", [1, 2**13, 2**14])
def test_places_near_each_other_get_unrelated_samples_of_a_hundred_million(stride):
    places, permutation = np.arange(0, 400_000, 2), Permutation.within([0, 10**8], rng())
    places += places // stride * stride * (stride > 1)
    first, second = permutation[places], permutation[places + stride]
    for cell in (lambda n: n * 16 // 10**8, lambda n: n % 16):
        assert chi_squared(np.bincount(cell(first) * 16 + cell(second))) < 331


def test_interleaving_keeps_each_runs_order_and_share():
    firsts, counts = np.array([0, 10**6, 2 * 10**6]), np.array([30_000, 10_960, 3])
    merged = Interleaving(firsts, counts, rng())
    numbers = merged[np.arange(counts.sum())]
    for first, count in zip(firsts, counts, strict=True):
        assert numbers[numbers // 10**6 == first // 10**6].tolist() == [
            *range(first, first + count)
        ]
    assert abs((numbers[:40_960].reshape(10, -1) < 10**6).sum(1) - 3000).max() <= 3
    assert merged[np.arange(9000, 20_000, 7)].tolist() == numbers[9000:20_000:7].tolist()


@given(LENGTHS, st.integers(1, 9), st.integers(1, 4), st.integers(0, 9))
def test_lanes_give_each_sample_once_from_their_own_episodes_window_by_window(
    lengths, window, lanes, number
):
    samples = whole_pass(order := plain(lengths, window), number, lanes=lanes)
    assert sorted(samples) == list(range(lengths.sum()))
    own = [episodes_of(order, samples[lane::lanes]) for lane in range(lanes)]
    assert sum(len(set(each)) for each in own) <= np.count_nonzero(lengths) + lanes - 1
    for each in own:
        # A window ends where no episode that has begun goes on.
        ends = [at for at in range(len(each) + 1) if set(each[:at]).isdisjoint(each[at:])]
        assert max(len(set(each[start:stop])) for start, stop in pairwise(ends)) <= window


def test_windows_are_full_and_shuffled_and_differ_with_the_pass_and_the_seed():
    order = plain([50] * 40, 8)
    windows = episodes_of(order, samples := whole_pass(order)).reshape(5, 400)
    assert [len(set(window[:100])) for window in windows] == [8] * 5
    assert abs(np.corrcoef(samples % 50, np.arange(2000) % 400)[0, 1]) < 0.07
    passes = [whole_pass(plain([50] * 40, 8, seed), n) for seed in range(3) for n in range(3)]
    assert len({frozenset(each[:400] // 50) for each in passes}) == 9


@given(
    DATASETS, st.none() | st.integers(4, 12), st.integers(1, 3), st.integers(1, 6), st.booleans()
)
def test_weighted_and_mixed_passes_draw_everything_within_one_of_its_due(
    given_, window, lanes, batch, apart
):
    datasets, shares = [], []
    for episodes, share in [*given_, ([], 1)]:
        counts, rates, values = np.array([*episodes, (6, 1, 0)]).T
        datasets.append(Chances(counts, rates.astype(float), 0 * values).balanced(values.tolist()))
        shares.append(share)
    order, unit = LazyOrder(datasets, shares, 0, window, apart), batch if apart else 1
    samples = whole_pass(order, 0, batch, lanes)
    ends = np.cumsum([each.counts.sum() for each in datasets])
    owners = ends.searchsorted(samples, side="right")
    assert (owners.reshape(-1, unit) == owners[::unit, None]).all()
    uses = np.split(np.bincount(samples, minlength=len(order)), ends[:-1])
    for own, used, share in zip(datasets, uses, shares, strict=True):
        assert abs(used.sum() - len(samples) * share / sum(shares)) < unit
        error = used - own.rates.repeat(own.counts) / own.total * used.sum()
        assert abs(error).max() < 1
        assert abs(np.bincount(own.classes.repeat(own.counts), error)).max() < 1
    if window and not (apart and batch % lanes):
        for lane in range(lanes):
            assert most_open(episodes_of(order, samples[lane::lanes])) <= window


@given(st.lists(LENGTHS, min_size=2, max_size=3), st.none() | st.integers(3, 9), st.integers(1, 4))
def test_a_mixture_by_size_gives_each_sample_once(datasets, window, lanes):
    order = LazyOrder([*map(Chances.even, datasets)], [*map(sum, datasets)], 0, window)
    assert sorted(whole_pass(order, lanes=lanes)) == list(range(len(order)))


def test_a_dataset_that_is_drawn_in_part_favours_no_sample():
    order = LazyOrder([Chances.even(np.array([7, 13])), Chances.even(np.array([4]))], [1, 3], 0)
    uses = np.bincount(np.concatenate([whole_pass(order, number) for number in range(200)]))
    assert uses[:20].sum() == 1200 and chi_squared(uses[:20]) < 44


@pytest.mark.parametrize("kind", ["mixed", "apart", "balanced"])
def test_a_few_episodes_with_half_of_the_draws_have_that_share_all_along_on_each_node(kind):
    counts = np.full(404, 100)
    if kind == "balanced":
        order = LazyOrder([Chances.even(counts).balanced([0] * 4 + [1] * 400)], [1], 0, 16)
    else:
        datasets = [Chances.even(counts[:4]), Chances.even(counts[4:])]
        order = LazyOrder(datasets, [1, 1], 0, 16, kind == "apart")
    lanes = episodes_of(order, whole_pass(order, batch=4, lanes=2)).reshape(-1, 2).T
    assert abs((lanes.reshape(2, 10, -1) < 4).mean(-1) - 0.5).max() < 0.05
    assert [most_open(lane) for lane in lanes] == [16, 16]
    assert len(set(lanes[0]) & set(lanes[1])) <= 2


@given(LENGTHS, st.integers(1, 4), st.sampled_from([1, 2, 3, 6]), st.integers(0, 400))
def test_any_ranks_with_the_same_joint_batch_go_on_with_the_same_stream(lengths, lanes, ranks, at):
    order, start = plain(lengths, 3), Mark(1, at)
    shards = [sampler(order, 6 // ranks, rank, ranks, lanes, start, 9) for rank in range(ranks)]
    for whole, *parts in zip(sampler(order, 6, 0, 1, lanes, start, 9), *shards, strict=True):
        drawn = sorted(pair for p in parts for pair in zip(p.numbers, p.indices, strict=True))
        assert drawn == list(zip(whole.numbers, whole.indices, strict=True))


@pytest.mark.parametrize(("lanes", "nodes"), [(2, 2), (3, 3), (4, 2)])
@pytest.mark.parametrize("start", [0, 1])
def test_the_ranks_of_a_node_share_its_episodes(lanes, nodes, start):
    order, seen = plain([10] * 24, 2), [set() for _ in range(nodes)]
    for rank in range(2 * nodes):
        for request in sampler(order, 2, rank, 2 * nodes, lanes, Mark(0, start), 19):
            seen[rank // 2] |= set(request.indices // 10)
    assert sum(map(len, seen)) == len(set.union(*seen))


def test_an_iterator_that_looks_ahead_into_later_passes_changes_nothing():
    own = sampler(plain([9] * 8, 3), 4, length=50)
    expected, behind = [request.indices.tolist() for request in own], iter(own)
    first = list(islice(behind, 5))
    assert [request.indices.tolist() for request in own] == expected
    assert [request.indices.tolist() for request in [*first, *behind]] == expected


@pytest.mark.parametrize("window", [None, 256])
@pytest.mark.parametrize("kind", ["plain", "weighted", "mixed", "apart"])
def test_the_order_of_a_hundred_million_samples_takes_little_memory_and_stays_as_it_is(
    kind, window
):
    counts = np.full(1000, 100_000)
    datasets = [Chances.even(counts[:100]), Chances.even(counts[100:])]
    order = {
        "plain": plain(counts, window),
        "weighted": LazyOrder([Chances.even(counts).balanced([0] + [1] * 999)], [1], 0, window),
        "mixed": LazyOrder(datasets, [1, 1], 0, window),
        "apart": LazyOrder(datasets, [1, 1], 0, window, True),
    }[kind]
    tracemalloc.start()
    try:
        request = next(iter(sampler(order, 3, start=Mark(1, 150_000_000))))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3e6
    assert request.indices.tolist() == PINNED[kind, window]

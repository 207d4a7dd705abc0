"""Above 2**21 samples, a new run's order is worked out as it is read, and an old run keeps its own."""

import numpy as np
import pytest
from runs import fit

from robofeed.collate import WindowCollator
from robofeed.datamodules import MixtureDataModule, create

# The first three batches that the first release gave, as (episode, step).
RELEASED = {
    "plain": [[(1, 1007734), (0, 335756)], [(1, 1017428), (0, 694237)], [(0, 843538), (1, 263818)]],
    "mixed": [[(4, 676568), (3, 379662)], [(1, 843348), (4, 580603)], [(4, 844656), (1, 1013762)]],
    "unmixed": [[(1, 173978), (1, 98528)], [(3, 4488), (3, 25794)], [(4, 528420), (3, 684297)]],
    "largest whole": [(1, 119146), (0, 1036910)],
}


def write(path, lengths):
    zeros = np.zeros((sum(lengths), 1), np.float32)
    np.savez(path, states=zeros, actions=zeros, traj_lengths=lengths)
    return path


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write(tmp_path_factory.mktemp("large") / "train.npz", [2**20, 2**20, 1])


def large(kind, root):
    options = {"collate": WindowCollator(), "normalize": {}, "val_fraction": 0, "batch_size": 2}
    if kind == "plain":
        return create("stitched", root=root, **options)
    datasets = {name: create("stitched", root=root) for name in "ab"}
    weights = {"a": 1, "b": 2}
    return MixtureDataModule(datasets, weights=weights, mix_batches=kind == "mixed", **options)


def samples(batch):
    return list(zip(batch["episode_index"].tolist(), batch["frame_index"].tolist(), strict=True))


def next_batch(module):
    return samples(next(iter(module.train_dataloader())))


def as_released(state):
    """The first release saved no layout and no window."""
    for own in (state, *state.get("datasets", {}).values()):
        del own["layout"], own["settings"]["shuffle_window"]
    return state


@pytest.mark.parametrize("kind", ["plain", "mixed", "unmixed"])
def test_a_released_checkpoint_keeps_its_order_through_later_checkpoints(root, kind):
    module = large(kind, root)
    assert next_batch(module) != RELEASED[kind][0]
    state = as_released(module.state_dict())
    for expected in RELEASED[kind][1:]:
        (module := large(kind, root)).load_state_dict(state)
        assert next_batch(module) == expected
        state = module.state_dict()


@pytest.mark.parametrize("kind", ["plain", "mixed"])
def test_a_new_run_resumes_in_its_own_order(root, kind):
    next_batch(module := large(kind, root))
    (resumed := large(kind, root)).load_state_dict(module.state_dict())
    assert next_batch(resumed) == next_batch(module) != RELEASED[kind][1]


def test_fine_tuning_from_a_released_checkpoint_gets_the_order_of_a_new_run(root):
    first = next_batch(module := large("plain", root))
    module.load_state_dict(as_released(module.state_dict()))
    assert list(map(samples, fit(module, max_steps=1)["train"])) == [first]


def test_the_largest_order_that_is_laid_out_whole_is_the_released_one(tmp_path):
    module = large("plain", write(tmp_path / "train.npz", [2**20, 2**20]))
    assert next_batch(module) == RELEASED["largest whole"]

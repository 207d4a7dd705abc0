import json
import pickle
import shutil
from pathlib import Path

import fakes
import numpy as np
import pytest
import torch
from helpers import CAMERA, TESTS, Recorder, assert_same, everything, python, trainer
from torchvision.transforms import v2

from robofeed.collate import ActCollator, SequenceCollator, SliceCollator, WindowCollator
from robofeed.datamodules import AlohaDataModule, MixtureDataModule, create
from robofeed.episodes import ACTION, LATENT, STATE, DatasetError
from robofeed.transforms import (
    CenterCrop,
    CropRotateJitter,
    ImageNetNormalize,
    Processor,
    RelativeActions,
    Reorient,
    TrimIdle,
)

SECOND = "observation.images.1"
DATA = fakes.episodes([6, 5, 7], size=(24, 32))
for number, episode in enumerate(DATA):
    episode.frames[0] = np.random.default_rng(number).integers(
        0, 256, episode.frames[0].shape, np.uint8
    )


def live(steps):
    return {
        STATE: DATA[0].states[steps].astype(np.float64),
        CAMERA: DATA[0].frames[0][steps],
        SECOND: torch.tensor(DATA[0].frames[1][steps]),
    }


@pytest.fixture
def root(tmp_path):
    return fakes.write_aloha(tmp_path / "data", DATA)


def checkpoint(module):
    run = trainer(max_steps=1)
    run.fit(Recorder(), module)
    run.save_checkpoint("run.ckpt")
    torch.load("run.ckpt", weights_only=True)
    return "run.ckpt"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "image_size": (np.int64(10), 14),
            "image_dtype": "uint8",
            "normalize": {STATE: "quantile", ACTION: "min_max"},
        },
        {
            "transforms": [Reorient("rotate_90", ["0"]), ImageNetNormalize(), TrimIdle()],
            "augment": [CropRotateJitter()],
        },
        {
            "transforms": [
                v2.Compose([v2.Resize(9, v2.InterpolationMode.BICUBIC), v2.CenterCrop(8)]),
                v2.Normalize([0.5], [0.2]),
            ]
        },
        {
            "transforms": [v2.ToDtype(torch.float32, scale=True), RelativeActions([0])],
            "image_dtype": "uint8",
            "augment": [lambda x: x],
        },
    ],
    ids=["plain", "resized", "ours", "torchvision", "relative"],
)
def test_a_live_observation_gives_exactly_what_training_saw(root, options):
    module = AlohaDataModule(
        root, collate=WindowCollator(2, 3), include=lambda name: True, **options
    )
    batch = everything(module.predict_dataloader())
    Processor.from_checkpoint(checkpoint(module)).save("processor.json")
    shutil.rmtree(root)
    assert Path("processor.json").stat().st_size < 4000
    for processor in (
        Processor.from_checkpoint("run.ckpt"),
        Processor.load("processor.json"),
        module.processor(),
    ):
        assert processor.cameras == [CAMERA, SECOND]
        for steps, index in [(2, (2, 1)), ([1, 2], 2), (np.array([[0, 1], [1, 2]]), slice(1, 3))]:
            assert_same(
                processor.observation(live(steps)), {key: batch[key][index] for key in live(0)}
            )
        for steps, index in [
            (2, 2),
            ([1, 2], 2),
            ([1, 2], slice(1, 3)),
            (np.array([[0, 1], [1, 2]]), slice(1, 3)),
        ]:
            expected = torch.tensor(np.stack([DATA[0].actions[t : t + 3] for t in range(3)]))[index]
            torch.testing.assert_close(
                processor.action(batch[ACTION][index], live(steps)), expected
            )


class Mine(AlohaDataModule):
    def __init__(self, folder: Path):
        super().__init__(
            folder, collate=ActCollator(2), cameras=["1", "0"], cache_dir=folder.parent / "cache"
        )


def test_a_subclass_deploys_without_lightning(root):
    _, qpos, *_ = everything((module := Mine(root)).predict_dataloader())
    code = f"""
import sys
from robofeed.transforms import Processor
processor = Processor.from_checkpoint({checkpoint(module)!r})
state = processor.observation({{{STATE!r}: [0, 1, 1]}})[{STATE!r}]
print([processor.cameras, state.tolist(), "lightning" in sys.modules])
"""
    result = python("-c", code)
    assert result.stdout.strip() == str([[SECOND, CAMERA], qpos[1].tolist(), False]), result.stderr


def test_one_dataset_of_a_mixture(root, tmp_path):
    datasets = {
        "a": AlohaDataModule(root),
        "b": create("zarr", root=fakes.write_zarr(tmp_path / "b")),
    }
    path = checkpoint(MixtureDataModule(datasets, image_size=(8, 8)))
    for name, dataset in datasets.items():
        found = Processor.from_checkpoint(path, dataset=name).observation(
            {STATE: fakes.state(0, 1)}
        )
        assert_same(found[STATE], everything(dataset.predict_dataloader())[STATE][1, 0])
    with pytest.raises(DatasetError, match="is of a mixture: dataset: expected one of 'a', 'b'"):
        Processor.from_checkpoint(path)


def halve(images):
    return images / 2


@pytest.mark.parametrize("unstorable", [halve, v2.Lambda(halve)])
def test_a_transform_that_cannot_be_stored_must_be_handed_back(root, unstorable):
    module = AlohaDataModule(root, transforms=(steps := [v2.CenterCrop(8), unstorable]))
    with pytest.raises(DatasetError, match="halve.*could not be stored"):
        Processor.from_checkpoint(checkpoint(module))
    for given in (steps, steps[1:]):
        found = Processor.from_checkpoint("run.ckpt", transforms=given).observation(live(0))
        assert_same(found[CAMERA], everything(module.predict_dataloader())[CAMERA][0, 0])


def test_the_encoder_must_be_handed_back_and_be_the_same(root):
    def encoder(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(
            torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(3 * 8 * 8, 4)
        )

    module = AlohaDataModule(
        root,
        encoder=encoder(0),
        image_size=(8, 8),
        collate=SliceCollator(2),
        normalize={LATENT: "min_max"},
    )
    path = checkpoint(module)
    for wrong in (None, encoder(1)):
        with pytest.raises(DatasetError, match="encoder: expected a Sequential with weights"):
            Processor.from_checkpoint(path, encoder=wrong)
    found = Processor.from_checkpoint(path, encoder=encoder(0)).observation(live([1, 2]))
    torch.testing.assert_close(
        found[LATENT], everything(module.predict_dataloader())[0][2], atol=1e-5, rtol=0
    )


def test_scaling_that_is_already_in_the_data_is_applied_and_undone(tmp_path):
    ranges = {
        "obs_min": np.zeros(3),
        "obs_max": np.full(3, 4),
        "action_min": [10, 0],
        "action_max": [30, 2],
    }
    np.savez(fakes.write_stitched(tmp_path) / "normalization.npz", **ranges)
    processor = Processor.from_checkpoint(
        checkpoint(create("stitched", root=tmp_path, collate=SequenceCollator(1)))
    )
    assert processor.observation({STATE: [0, 1, 4]})[STATE].tolist() == pytest.approx(
        [-1, -0.5, 1], abs=1e-5
    )
    assert processor.action(torch.tensor([0.5, 0])).tolist() == [25, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda p: p.observation({"observation.stat": np.zeros(3)}),
            "Did you mean 'observation.state'",
        ),
        (lambda p: p.observation({STATE: np.zeros(4)}), r"ends in \(3,\)"),
        (
            lambda p: p.observation({CAMERA: np.zeros((3, 24, 32), np.uint8)}),
            r"expected uint8 \(..., 24, 32, 3\)",
        ),
        (lambda p: p.observation({CAMERA: np.full((24, 32, 3), 200.0)}), "pixels from 0 to 1"),
        (lambda p: p.action(torch.zeros(2)), "Pass the raw observation"),
    ],
)
def test_wrong_live_input_is_an_error(root, call, message):
    with pytest.raises(DatasetError, match=message):
        call(AlohaDataModule(root, transforms=[RelativeActions()]).processor())


def test_a_checkpoint_without_our_state_or_from_the_future_is_refused():
    for content, message in [
        ({"state_dict": {}}, "the state of one robofeed DataModule"),
        ({"robofeed_state": 3}, "Upgrade"),
    ]:
        torch.save(content, "other.ckpt")
        with pytest.raises(DatasetError, match=message):
            Processor.from_checkpoint("other.ckpt")


class TestStoredByVersion1:
    """These files were written by the first release. They never change, and must always open."""

    FOLDER = TESTS / "fixtures/v1"

    def test_a_normalizer_that_was_pickled_with_a_model(self):
        normalizer = pickle.loads((self.FOLDER / "normalizer.pickle").read_bytes())
        assert normalizer.normalize(ACTION, [3.0, 0.0]).tolist() == [1, -0.5]
        assert normalizer.unnormalize(STATE, [3.0]).tolist() == [3]
        assert normalizer.to_plain()["modes"] == {ACTION: "mean_std"}

    def test_a_processor_that_was_pickled_with_a_model(self):
        """Its transforms are `RelativeActions([0])`, a flip and `torch.neg`."""
        processor = pickle.loads((self.FOLDER / "processor.pickle").read_bytes())
        action = processor.action(torch.zeros(2), {STATE: np.ones(3)})
        assert action.tolist() == pytest.approx([-5.2647, 1.5], abs=1e-4)
        images = processor.observation({CAMERA: np.full((8, 12, 3), 255, np.uint8)})[CAMERA]
        assert_same(images, -torch.ones(3, 4, 6))

    def module(self, root, **options):
        transforms = [
            RelativeActions([0]),
            Reorient("flip_vertical"),
            v2.CenterCrop(4),
            ImageNetNormalize(),
        ]
        normalize = {STATE: "mean_std", ACTION: "min_max"}
        fakes.write_aloha(root, fakes.episodes([4, 4, 4], cameras=1))
        return AlohaDataModule(
            root, transforms=transforms, normalize=normalize, batch_size=2, **options
        )

    def test_the_processor_opens(self):
        for processor in (
            Processor.from_checkpoint(self.FOLDER / "state.ckpt"),
            Processor.load(self.FOLDER / "processor.json"),
        ):
            found = processor.observation({STATE: [1, 1.5, 101.5], CAMERA: fakes.frame(0, 0)})
            assert found[STATE].tolist() == [0, 0, 0] and found[CAMERA].shape == (3, 4, 4)
            assert found[CAMERA][0, 0, 0] == pytest.approx((10 / 255 - 0.485) / 0.229)
            assert processor.action(torch.tensor([-1.0, 0]), {STATE: [0, 7, 0]}).tolist() == [
                -2,
                7.5,
            ]

    def test_the_stream_resumes(self, tmp_path):
        module = self.module(tmp_path)
        module.load_state_dict(torch.load(self.FOLDER / "state.ckpt", weights_only=True))
        batch = everything(module.train_dataloader())
        found = [batch["episode_index"].tolist(), batch["frame_index"].tolist()]
        assert found == json.loads((self.FOLDER / "next_samples.json").read_text())

    def test_the_statistics_open(self, tmp_path):
        stats = self.module(tmp_path, stats_file=self.FOLDER / "stats.json").stats
        assert stats[STATE].keys() == {"mean", "std", "min", "max", "q01", "q99", "count"}
        assert (stats[STATE]["mean"].tolist(), stats[ACTION]["max"].tolist()) == (
            [1, 1.5, 101.5],
            [0, 0.5],
        )


def test_a_url_is_not_taken_for_a_local_folder(tmp_path):
    data = create("aloha", root=fakes.write_aloha(tmp_path / "data"))
    for write in (
        data.processor().save,
        data.normalizer.save,
        data.save_stats,
        lambda url: create("aloha", root=data.root, cache_dir=url).setup("fit"),
    ):
        with pytest.raises(DatasetError, match="expected one on a disk, found a URL"):
            write("memory://bucket/file.json")
    assert not Path("memory:").exists()


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        ([None, 1], "finite numbers"),
        ([1], "one shape"),
        (["n/a", 1], "numbers by"),
        (..., "KeyError.'features'"),
    ],
)
def test_a_processor_file_that_was_edited_wrongly_is_refused(tmp_path, mean, message):
    root, path = fakes.write_aloha(tmp_path / "data"), tmp_path / "processor.json"
    AlohaDataModule(root).processor().save(path)
    content = json.loads(path.read_text())
    if mean is ...:
        del content["processor"]["features"]
    else:
        content["processor"]["normalizer"]["stats"]["action"]["mean"] = mean
    path.write_text(json.dumps(content))
    with pytest.raises(DatasetError, match=f"processor.json: .*{message}"):
        Processor.load(path)


def halved(images):
    return images / 2


@pytest.mark.parametrize("check", [True, False])
def test_the_transforms_may_come_without_the_eval_transforms(tmp_path, check):
    root, path = fakes.write_aloha(tmp_path / "data"), tmp_path / "processor.json"
    own = [Reorient("rotate_180"), halved]
    module = AlohaDataModule(root, transforms=own, eval_transforms=[CenterCrop(0.8)])
    module.processor().save(path)
    live = Processor.load(path, transforms=own, check=check).observation(
        {CAMERA: fakes.frame(0, 0)}
    )
    assert live[CAMERA].equal(module.predict_dataloader().dataset[0][CAMERA][0])

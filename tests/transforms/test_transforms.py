import fakes
import numpy as np
import pytest
import torch
from fakes import SCENE
from helpers import CAMERA, Recorder, all_samples, assert_same, everything, pixels, trainer
from torchvision.transforms import v2

from robofeed.collate import ActCollator, SequenceCollator, WindowCollator
from robofeed.datamodules import AlohaDataModule
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import (
    CropRotateJitter,
    ImageNetNormalize,
    RelativeActions,
    Reorient,
    TrimIdle,
)


@pytest.fixture
def root(tmp_path):
    return fakes.write_aloha(tmp_path / "data", fakes.episodes([4, 4]))


class TestRelativeActions:
    @pytest.mark.parametrize(
        ("options", "expected"),
        [
            ({}, [[-2, 0.5], [-2, 1.5]]),
            ({"absolute": [-1]}, [[-2, 2.5], [-2, 3.5]]),
            ({"absolute": [0], "state_columns": [2]}, [[-1, -99.5], [-1, -98.5]]),
        ],
    )
    def test_a_chunk_is_relative_to_the_state_at_its_anchor(self, root, options, expected):
        batch = all_samples(
            "aloha", root, transforms=[RelativeActions(**options)], collate=WindowCollator(2, 2)
        )
        assert batch[ACTION][6].tolist() == expected and batch[STATE][6, 1].tolist() == [1, 2, 102]

    def test_statistics_are_fitted_after_it_on_unpadded_training_steps(self, root):
        module = AlohaDataModule(
            root, transforms=[RelativeActions([0])], collate=ActCollator(3), val_fraction=0.5
        )
        values = np.array([0.5] * 4 + [1.5] * 3 + [2.5] * 2)
        stats = module.stats[ACTION]
        assert (stats["count"], stats["mean"].tolist(), stats["std"][1]) == (
            9,
            [0, pytest.approx(values.mean())],
            pytest.approx(values.std(ddof=1)),
        )
        *_, actions, is_pad = everything(module.train_dataloader())
        assert actions[~is_pad].mean(0).tolist() == pytest.approx([0, 0], abs=1e-6)
        module.save_stats("stats.json")
        with pytest.raises(
            DatasetError, match=r"expected ones fitted after \[\], found.*RelativeActions"
        ):
            AlohaDataModule(root, stats_file="stats.json").setup("fit")

    def test_columns_that_do_not_fit_and_use_as_augmentation_are_refused(self, root):
        with pytest.raises(DatasetError, match="a state column for each relative action"):
            all_samples("aloha", root, transforms=[RelativeActions()], base_action="always")
        with pytest.raises(
            DatasetError, match="augment: expected a list of transform objects for images"
        ):
            AlohaDataModule(root, augment=[RelativeActions()])


@pytest.mark.parametrize(
    ("how", "move"),
    [
        ("flip_vertical", np.flipud),
        ("flip_horizontal", np.fliplr),
        ("rotate_90", np.rot90),
        ("rotate_180", lambda frame: np.rot90(frame, 2)),
        ("rotate_270", lambda frame: np.rot90(frame, 3)),
    ],
)
def test_reorient_by_name_on_frames_and_on_tensors(root, how, move):
    for before in ([], [v2.Identity()]):
        batch = all_samples("aloha", root, transforms=[*before, Reorient(how, cameras=["0"])])
        assert np.array_equal(pixels(batch[CAMERA][0, 0]), move(fakes.frame(0, 0)))
        assert np.array_equal(pixels(batch["observation.images.1"][0, 0]), fakes.frame(0, 0, 1))
    with pytest.raises(DatasetError, match="cameras: expected one of"):
        AlohaDataModule(root, transforms=[Reorient(how, ["wrist"])]).setup("fit")


def test_imagenet_normalization_runs_after_augmentation(root):
    plain = everything(AlohaDataModule(root, augment=[CropRotateJitter()]).train_dataloader())
    module = AlohaDataModule(
        root, transforms=[ImageNetNormalize()], augment=[CropRotateJitter()], image_dtype="uint8"
    )
    expected = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(plain[CAMERA])
    assert_same(everything(module.train_dataloader())[CAMERA], expected)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [2, 3, 4, 5, 0]),
        ({"margin": 1}, [1, 2, 3, 4, 5, 6, 0, 1]),
        ({"threshold": 0}, [0, 1, 2, 3, 4, 5, 0]),
        ({"feature": ACTION}, [*range(8), 0, 1, 2]),
    ],
)
def test_idle_steps_are_trimmed_from_both_ends_only(tmp_path, options, kept):
    data = fakes.episodes([8, 3])
    data[0].states[:] = np.array([0, 1e-4, 0, 1, 1, 2, 2, 2])[:, None]
    data[1].states[:] = 5
    module = AlohaDataModule(
        fakes.write_aloha(tmp_path, data),
        transforms=[TrimIdle(**options)],
        collate=WindowCollator(action_steps=9),
        val_fraction=0,
        normalize={},
    )
    batch = everything(module.predict_dataloader())
    assert (batch[ACTION][:, 0, 1] - 0.5).tolist() == kept
    assert pixels(batch[CAMERA])[:, 0, -1, -1, 1].tolist() == [5 + 10 * step for step in kept]
    assert batch[ACTION][0, -1, 1] == max(kept) + 0.5
    assert module.stats[ACTION]["mean"][1] == pytest.approx(np.mean(kept) + 0.5)


class Hooked(Recorder):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.hooked = batch
        return batch


@pytest.mark.filterwarnings("ignore:You have overridden `on_after_batch_transfer`")
@pytest.mark.parametrize(
    "collate", [WindowCollator(2), ActCollator(2), SequenceCollator(2, use_img=True)], ids=repr
)
def test_images_can_travel_as_uint8_and_be_finished_on_the_device(tmp_path, collate):
    data = fakes.episodes([4, 4])
    for episode in data:
        episode.frames = [np.stack([SCENE] * 4), np.stack([SCENE[::-1]] * 4)]
    options = {
        "collate": collate,
        "image_size": (60, 80),
        "image_dtype": "float32",
        "transforms": [Reorient("rotate_180")],
    }
    options |= {
        "augment": [CropRotateJitter(), v2.RandomErasing()],
        "root": fakes.write_aloha(tmp_path, data),
    }
    on_cpu, on_device = (
        AlohaDataModule(**options),
        AlohaDataModule(images_on_device=True, **options),
    )
    trainer(max_epochs=1).fit(model := Hooked(), on_device)
    # OpenCV 4.11 warps in steps of 1/32 pixel, which shows at sharp edges.
    torch.testing.assert_close(
        model.seen["train"], list(on_cpu.train_dataloader()), atol=6 / 255, rtol=0
    )
    assert_same(model.seen["val"], list(on_cpu.val_dataloader()))
    assert model.hooked is model.seen["val"][-1]

    pending = next(iter(AlohaDataModule(images_on_device=True, **options).train_dataloader()))
    assert {images.dtype for images in pending["values"].values() if images.ndim >= 5} == {
        torch.uint8
    }
    assert_same(on_device.finish_batch(pending), model.seen["train"][0])
    pending["values"] = {key: values.to("meta") for key, values in pending["values"].items()}
    finished = on_device.finish_batch(pending)
    assert (finished[CAMERA] if isinstance(finished, dict) else finished[0]).is_meta


@pytest.mark.parametrize(("given", "columns"), [(np.array([6, 13]), [6, 13]), (6, [6]), (0, [0])])
def test_absolute_columns_may_be_an_array_or_one_number(given, columns):
    assert RelativeActions(absolute=given).absolute == columns


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_mask_is_not_taken_for_the_columns_0_and_1(kind):
    with pytest.raises(DatasetError, match="absolute: expected column numbers"):
        RelativeActions(absolute=kind([False, False, True]))

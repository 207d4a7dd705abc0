import pickle

import fakes
import pytest
import torch
from helpers import CAMERA, all_samples, assert_same, everything
from torch import nn
from torchvision.transforms import v2

from robofeed.collate import MaskGitCollator, SliceCollator
from robofeed.datamodules import AlohaDataModule
from robofeed.episodes import LATENT, DatasetError
from robofeed.transforms import CropRotateJitter


class Corner(nn.Module):
    """The last pixel, which tells episode, step and camera."""

    def __init__(self, scale=255, fails_after=None):
        super().__init__()
        self.scale, self.shift = scale, nn.Parameter(torch.zeros(()))
        self.dropout, self.frozen = nn.Dropout(0.9), nn.Dropout().eval()
        self.sizes, self.limit = [], fails_after

    def forward(self, images):
        self.sizes.append(len(images))
        if self.limit and len(self.sizes) > self.limit:
            raise KeyboardInterrupt
        return self.dropout(images[:, :, -1, -1] * self.scale + self.shift).round()


@pytest.fixture
def root(tmp_path):
    return fakes.write_aloha(tmp_path / "data", fakes.episodes([5, 9]))


@pytest.mark.parametrize("name", fakes.WRITERS)
def test_every_format_embeds_its_cameras(tmp_path, name):
    batch = all_samples(
        name, fakes.WRITERS[name](tmp_path, fakes.episodes([3, 2])), encoder=Corner()
    )
    cameras = range(batch[LATENT].shape[2])
    steps = zip(batch["episode_index"].tolist(), batch["frame_index"].tolist(), strict=True)
    assert batch[LATENT][:, 0].tolist() == [
        [fakes.frame(e, t, c)[-1, -1].tolist() for c in cameras] for e, t in steps
    ]
    assert not [key for key in batch if "images" in key]


def test_it_runs_once_in_bounded_batches_and_its_modes_come_back(root):
    encoder = Corner()
    module = AlohaDataModule(root, encoder=encoder, encoder_batch_size=4, collate=SliceCollator(2))
    assert (module.features[LATENT].shape, module.state_dim, encoder.sizes) == ((2, 3), 3, [2])
    expected = everything(loader := module.predict_dataloader())
    assert expected[0].shape == (14, 2, 2, 3)
    assert encoder.sizes == [2, 8, 8, 8, 4]
    assert [encoder.training, encoder.dropout.training, encoder.frozen.training] == [
        True,
        True,
        False,
    ]
    assert_same(
        all_samples("aloha", root, encoder=encoder, collate=SliceCollator(2), num_workers=1),
        expected,
    )
    assert len(encoder.sizes) == 5
    pickled = pickle.dumps(loader.dataset)
    assert b"Corner" not in pickled
    assert_same(pickle.loads(pickled)[next(iter(loader.sampler))], expected)


def test_the_cache_follows_the_data_the_weights_and_the_image_settings(root):
    def first(encoder=None, **options):
        return all_samples("aloha", root, encoder=encoder or Corner(), **options)[LATENT][
            0, 0, 0
        ].tolist()

    assert first() == [10, 5, 40]
    shifted = Corner()
    nn.init.ones_(shifted.shift)
    assert first(shifted) == [11, 6, 41]
    assert first(Corner(scale=510)) == [20, 10, 80]
    assert first(cameras=["1"]) == [10, 5, 120]
    assert first(channel_order="bgr") == [40, 5, 10]
    assert first(image_size=(1, 1)) == [25, 21, 53]
    assert first(transforms=[v2.RandomInvert(1)]) == [245, 250, 215]
    assert first(transforms=[lambda x: x * 2]) == [20, 10, 80]
    assert first(transforms=[lambda x: x * 3]) == [30, 15, 120]
    fakes.write_aloha(root, fakes.episodes([5, 9, 2])[::-1][:2])
    assert first() == [30, 5, 40]


def test_an_interrupted_run_leaves_no_half_cache(root, tmp_path):
    options = {"cache_dir": tmp_path / "cache", "encoder_batch_size": 4}
    encoder = Corner(fails_after=3)
    with pytest.raises(KeyboardInterrupt):
        all_samples("aloha", root, encoder=encoder, collate=SliceCollator(), **options)
    assert encoder.training
    arrays = [path for path in (tmp_path / "cache").rglob("*.bin*") if path.suffix != ".lock"]
    assert {p.stat().st_size for p in arrays} <= {14 * 8, 14 * 12}, "at most actions and states"
    assert all_samples("aloha", root, encoder=Corner(), **options)[LATENT][-1, 0, 0].tolist() == [
        20,
        85,
        40,
    ]


def test_a_latent_grid_feeds_maskgit(root):
    collate = MaskGitCollator(2, apply_mask=False)
    batch = all_samples("aloha", root, encoder=nn.AvgPool2d(4), cameras=["0"], collate=collate)
    frames = all_samples("aloha", root)[CAMERA][:2, 0]
    assert_same(batch["input_ids"][0], nn.AvgPool2d(4)(frames).permute(0, 2, 3, 1).reshape(-1, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": Corner(), "augment": [CropRotateJitter()]}, "`encoder` or `augment`"),
        ({"embed_goal": True}, "expected an `encoder`"),
        ({"encoder": Corner(), "embed_goal": True}, "`encoder` needs the feature 'goal'"),
        ({"encoder": nn.Flatten(0)}, "expected a tensor of 2 rows"),
    ],
)
def test_what_cannot_work_is_refused(root, options, message):
    with pytest.raises(DatasetError, match=message):
        all_samples("aloha", root, **options)


def test_a_datamodule_that_is_pickled_before_setup_can_still_embed(root):
    module = AlohaDataModule(root, encoder=Corner(), cache_frames=True)
    assert module.action_dim == 2
    batch = everything(pickle.loads(pickle.dumps(module)).predict_dataloader())
    assert batch[LATENT][-1, 0, 0].tolist() == [20, 85, 40]

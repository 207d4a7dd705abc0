"""`decode_on_device`."""

from functools import partial

import fakes
import h5py
import pytest
from device_roads import assert_close, on_each_device, scenes
from helpers import assert_same

from robofeed.demo.rlds_writer import write_shards
from robofeed.episodes import DatasetError
from robofeed.formats.aloha import AlohaReader
from robofeed.pipeline import Feed


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_aloha(
        tmp_path_factory.mktemp("jpeg"), scenes(), storage="padded", language_raw=[b"push"]
    )


def test_a_subclasss_own_read_is_never_passed_by(tmp_path):
    class Blanked(AlohaReader):
        def read(self, episode, key, steps, out):
            out[...] = 7

    root = fakes.write_aloha(tmp_path, fakes.episodes([4]), storage="padded")
    build = partial(Feed, Blanked, root, image_dtype="uint8", val_fraction=0)
    (batch,) = build().predict_dataloader()
    assert batch["observation.images.0"].unique().tolist() == [7]
    with pytest.raises(DatasetError, match="stored as JPEG, found none"):
        list(build(device="cpu", decode_on_device=True).predict_dataloader())


@pytest.mark.parametrize("name", ["aloha", "rlds", "video"])
def test_on_the_cpu_its_pixels_are_opencvs(root, tmp_path, name):
    options = {"root": root}
    if name == "rlds":
        steps = [fakes.rlds_steps(e, lambda image: fakes.jpeg(image).tobytes()) for e in scenes()]
        write_shards(tmp_path, {"train": steps})
    elif name == "video":
        fakes.write_lerobot(tmp_path, scenes(), video={})
    options |= (
        {"root": tmp_path, "cache_frames": name == "video" and "jpeg"} if name != "aloha" else {}
    )
    there = Feed(**options, device="cpu", decode_on_device=True)
    assert_same(list(there.train_dataloader()), list(Feed(**options).train_dataloader()))


@on_each_device
def test_frames_of_several_sizes_keep_their_places(tmp_path, device):
    fakes.write_aloha(tmp_path, scenes([5]) + scenes([6], (32, 40)), storage="variable")
    build = partial(Feed, "aloha", tmp_path, image_size=(24, 36), batch_size=8, val_fraction=0)
    there = build(device=device, decode_on_device=True)
    assert_close(list(there.train_dataloader()), list(build().train_dataloader()), device)


@on_each_device
def test_a_bad_frame_is_named_and_other_data_is_refused(tmp_path, device):
    with h5py.File(
        fakes.write_aloha(tmp_path / "a", scenes([5]), storage="padded") / "episode_0.hdf5",
        "r+",
    ) as file:
        file["observations/images/1"][3, 700:] = 0
    for root, message in (
        (tmp_path / "a", "step 3.*a JPEG that is cut short"),
        (fakes.write_aloha(tmp_path / "b"), "Set cache_frames='jpeg'"),
    ):
        with pytest.raises(DatasetError, match=message):
            list(
                Feed(
                    "aloha", root, val_fraction=0, device=device, decode_on_device=True
                ).predict_dataloader()
            )

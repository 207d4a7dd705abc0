"""`robofeed bench`."""

import json
import time
from pathlib import Path

import fakes
import pytest
from helpers import CAMERA, Recorder

from robofeed.transforms import FeatureTransform


@pytest.fixture
def root(tmp_path):
    return fakes.write_aloha(tmp_path / "données [1]", fakes.episodes([4, 4, 9]))


def test_bench_attributes_time_only_to_stages_that_run(tool, root, tmp_path):
    def stages(source, *options):
        report = tool("bench", source, "--json", "--seconds=0.05", *options)
        assert report["samples_per_second"] > 0 and report["memory_mb"] > 0
        assert sum(report["time_shares"].values()) == pytest.approx(1)
        return {stage for stage, share in report["time_shares"].items() if share} - {
            "other",
            "read",
        }

    assert stages(root, "--data.image_dtype=uint8") == set()
    jpeg = fakes.write_aloha(tmp_path / "jpeg", storage="padded")
    assert stages("act_diffusion", "--data.root", jpeg) == {"decode", "augment", "convert"}


def test_bench_counts_a_resize_within_a_decode_once(tool, tmp_path):
    jpeg = fakes.write_aloha(tmp_path, storage="padded")
    options = ["--data.image_size=[900, 900]", "--data.batch_size=2", "--data.image_dtype=uint8"]
    shares = tool("bench", jpeg, "--json", "--seconds=0.05", *options)["time_shares"]
    # Reading is what remains of a gather, so a resize that counted twice would leave none.
    assert min(shares["read"], shares["decode"], shares["resize"]) > 0


class Sleeper(Recorder):
    def __init__(self, seconds: float):
        super().__init__()
        self.seconds = seconds

    def training_step(self, batch, batch_idx):
        time.sleep(self.seconds)
        return self.weight**2


class Dawdle(FeatureTransform):
    changes = CAMERA

    def forward(self, values, current):
        time.sleep(0.1)
        return values.mul_(1.0)  # The trial with uint8 fails here, and must not end the command.


class DawdleOnFloats(Dawdle):
    def forward(self, values, current):
        return super().forward(values, current) if values.is_floating_point() else values


def test_bench_names_the_option_that_helps(tool, root):
    data = {"root": str(root), "transforms": [{"class_path": f"{__name__}.DawdleOnFloats"}]}
    model = {"class_path": f"{__name__}.Sleeper", "init_args": {"seconds": 0.0}}
    config = {"model": model, "data": {"class_path": "aloha", "init_args": data}}
    Path("run.yaml").write_text(json.dumps(config))
    assert (
        "image_dtype=uint8"
        in tool("bench", "run.yaml", "--seconds=0.01", "--json")["pace"]["gains"]
    )


@pytest.mark.parametrize("slow", ["model", "loader"])
def test_bench_says_who_sets_the_pace(tool, root, slow):
    data = {
        "root": str(root),
        "transforms": [{"class_path": f"{__name__}.Dawdle"}] * (slow == "loader"),
    }
    model = {"class_path": f"{__name__}.Sleeper", "init_args": {"seconds": 0.5 * (slow == "model")}}
    Path("run.yaml").write_text(
        json.dumps({"model": model, "data": {"class_path": "aloha", "init_args": data}})
    )
    found = tool("bench", "run.yaml", "--seconds=0.01", "--json")["pace"]
    assert (found["model"], found["set_by"]) == ("Sleeper", slow)

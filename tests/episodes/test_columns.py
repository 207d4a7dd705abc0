"""Column names, and the selectors of `keys`."""

import json

import fakes
import numpy as np
import pytest
import torch
from helpers import all_samples, everything

from robofeed.cli import main
from robofeed.datamodules import create
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import FeatureTransform, Processor, RelativeActions

NAMES = ["left_elbow", "left_grip", "right_elbow", "right_grip", "neck"]
GROUPS = {"left_arm": (0, 2), "right_arm": (2, 4), "head": (4, 5)}


def values(episode, step):
    return 1000 * episode + 10 * np.asarray(step)[..., None] + np.arange(5.0)


def write(root, order=range(5), groups=GROUPS, edit=lambda data: None):
    order = list(order)
    steps = [values(e, np.arange(n))[:, order].astype("f4") for e, n in enumerate([4, 3])]
    edit(data := [fakes.Episode(own, -own, []) for own in steps])
    named = {"dtype": "float32", "names": [NAMES[place] for place in order]}
    fakes.write_lerobot(root, data, info={"features": {STATE: named, ACTION: named}})
    spans = {name: {"start": start, "end": end} for name, (start, end) in groups.items()}
    (root / "meta/modality.json").write_text(json.dumps({"state": spans, "action": spans}))
    return root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write(tmp_path_factory.mktemp("named"))


@pytest.mark.parametrize(
    ("given", "columns"),
    [
        ("action[0:2]", [0, 1]),
        ("action[3:]", [3, 4]),
        ("action[:-3]", [0, 1]),
        ("action[::2]", [0, 2, 4]),
        ("action [ 4, 0:2 ]", [4, 0, 1]),
        ("action[-1]", [4]),
        ("action[neck]", [4]),
        ("action[left_*]", [0, 1]),
        ("action[*_grip]", [1, 3]),
        ("action[*_arm]", [0, 1, 2, 3]),
        (["action[right_arm]", "action[left_arm]"], [2, 3, 0, 1]),
        (["action[head]", "action"], [4, 0, 1, 2, 3, 4]),
    ],
)
def test_selectors_take_their_columns_in_the_order_given(root, given, columns):
    data = create("lerobot", root=root, keys={ACTION: given}, normalize={}, val_fraction=0)
    batch = everything(data.predict_dataloader())
    expected = -values(batch["episode_index"].numpy()[:, None], batch["frame_index"].numpy())
    assert batch[ACTION][:, 0].tolist() == expected[:, columns].tolist()
    assert data.stats[ACTION]["min"].tolist() == expected.min(0)[columns].tolist()
    assert data.features[ACTION].names == tuple(NAMES[column] for column in columns)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("action[0:7]", "within 0:5.*found '0:7'"),
        ("action[5]", "within 0:5"),
        ("action[3:1]", "found '3:1'"),
        ("action[::0]", "found '::0'"),
        ("action[:, 0:2]", "columns alone.*Drop the `:,`"),
        ("action[..., 1]", "columns alone"),
        ("action[]", "found ''"),
        ("action[rigth_arm]", "'left_arm'.*Did you mean 'right_arm'"),
        ("action[0, foot_*]", r"found 'foot_\*'"),
        ("actoin[0]", "Did you mean 'action'"),
        ("task[0]", "expected a vector, found text"),
        ([["action", 0]], "quote a selector"),
    ],
)
def test_a_selector_that_does_not_fit_is_named(root, given, message):
    with pytest.raises(DatasetError, match=message):
        create("lerobot", root=root, keys={ACTION: given}).setup("fit")


def test_selectors_follow_columns_that_a_second_root_has_in_another_order(root, tmp_path):
    groups = {"left_arm": (3, 5), "right_arm": (1, 3), "head": (0, 1)}
    other = write(tmp_path / "other", [4, 2, 3, 0, 1], groups)
    batch = all_samples("lerobot", [root, other], keys={STATE: f"{STATE}[right_arm, 0]"})
    assert (batch[STATE][:, 0] % 10).tolist() == [[2, 3, 0]] * 14
    wrong = write(tmp_path / "wrong", groups={"right_arm": (1, 3)})
    with pytest.raises(DatasetError, match=r"group 'right_arm'.*expected \[., .\], found"):
        all_samples("lerobot", [root, wrong], keys={STATE: f"{STATE}[right_arm]"})


def test_nan_counts_only_in_chosen_columns_and_its_column_is_named(tmp_path):
    root = write(tmp_path / "data", edit=lambda data: data[1].actions.__setitem__((2, 3), np.nan))
    assert all_samples("lerobot", root, keys={ACTION: "action[left_arm]"})[ACTION].isfinite().all()
    with pytest.raises(DatasetError, match=r"nan at index \[1\] \(right_grip\)"):
        all_samples("lerobot", root, keys={ACTION: "action[right_arm]"})


def test_names_go_when_a_step_changes_the_width_or_none_are_stored(root, tmp_path):
    class Doubled(FeatureTransform):
        changes = STATE

        def forward(self, values, current):
            return torch.cat([values, values], -1)

    features = create("lerobot", root=root, transforms=[Doubled(), RelativeActions()]).features
    assert (features[STATE].names, features[ACTION].names) == (None, tuple(NAMES))
    assert create("aloha", root=fakes.write_aloha(tmp_path)).features[ACTION].names is None


def test_the_tools_name_columns(tmp_path, capsys):
    root = write(tmp_path / "data", edit=lambda data: [e.actions[:, 4].fill(1) for e in data])
    for tool, expected in [
        ("inspect", ", ".join(NAMES)),
        ("stats", "\n  right_grip "),
        ("check", "Columns [neck] never change"),
    ]:
        assert main([tool, str(root)]) == 0
        assert expected in capsys.readouterr().out


def test_the_processor_takes_the_same_columns_from_the_robot(tmp_path):
    keys = {STATE: "qpos[2, 0]", ACTION: "action[1]"}
    options = {"keys": keys, "transforms": [RelativeActions()], "cameras": []}
    data = create("aloha", root=fakes.write_aloha(tmp_path / "data"), **options)
    data.processor().save("processor.json")
    processor, batch = Processor.load("processor.json"), next(iter(data.predict_dataloader()))
    whole = fakes.state(1, 2)
    for live in (
        {STATE: whole[[2, 0]]},
        {STATE: whole},
        {"qpos": whole},
        {"observations/qpos": whole},
    ):
        assert processor.observation(live)[STATE].tolist() == batch[STATE][7, 0].tolist()
        assert processor.action(batch[ACTION][7, 0], live).tolist() == pytest.approx(
            [2.5], abs=1e-4
        )
    assert processor.columns[ACTION] == [("action", 1)]
    with pytest.raises(DatasetError, match=r"ends in \(3,\), found \(4,\)"):
        processor.observation({"qpos": np.zeros(4)})


def test_select_reorders_an_array_that_is_as_wide_as_its_feature(root):
    keys = {STATE: f"{STATE}[head, *_arm]"}
    processor = create("lerobot", root=root, keys=keys, normalize={}).processor()
    chosen = processor.select({STATE: values(0, 0)})
    assert processor.observation(chosen)[STATE].tolist() == [4, 0, 1, 2, 3]
    assert processor.names[STATE] == [NAMES[4], *NAMES[:4]]


def test_stored_ranges_follow_their_columns(tmp_path):
    root = fakes.write_stitched(tmp_path / "data")
    ranges = {
        "obs_min": [0, 10, 20],
        "obs_max": [2, 14, 26],
        "action_min": [0, 0],
        "action_max": [8, 8],
    }
    np.savez(root / "normalization.npz", **ranges)
    data = create("stitched", root=root, keys={ACTION: ["states[2]", "actions[0]"]}, normalize={})
    assert data.unnormalize(ACTION, torch.ones(2)).tolist() == pytest.approx([26, 8], abs=1e-4)


def test_the_groups_of_the_real_gr00t_sample(reference):
    root = reference / "samples/lerobot-v20-gr00t-picknplace"
    whole = all_samples("lerobot", root, cameras=[])[ACTION]
    keys = {ACTION: ["action[right_arm]", "action[left_hand]"]}
    chosen = all_samples("lerobot", root, cameras=[], keys=keys)[ACTION]
    assert torch.equal(chosen, torch.cat([whole[..., 22:29], whole[..., 7:13]], -1))


def test_statistics_of_columns_in_another_order_are_refused(root, tmp_path):
    (first := create("lerobot", root=root)).save_stats(path := tmp_path / "stats.json")
    other = {"root": write(tmp_path / "other", [2, 3, 0, 1, 4]), "stats_file": path}
    with pytest.raises(DatasetError, match="columns 'right_elbow'.* found 'left_elbow'"):
        create("lerobot", **other).setup("fit")
    keys = {name: f"{name}[{', '.join(NAMES)}]" for name in (STATE, ACTION)}
    lined_up = everything(create("lerobot", keys=keys, **other).predict_dataloader())
    assert lined_up[ACTION].equal(everything(first.predict_dataloader())[ACTION])

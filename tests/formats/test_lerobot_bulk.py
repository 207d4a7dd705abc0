"""Episodes in bulk give just what they give one by one: values, repairs and errors."""

import pickle
import shutil

import fakes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robofeed.episodes import ACTION, STATE, TASK, DatasetError
from robofeed.formats.lerobot import LeRobotReader
from robofeed.pipeline import Feed

LENGTHS = [4, 6, 3, 5, 7, 4, 2, 6, 5]
CAMERA = "observation.images.0"
TABLE = "meta/episodes/chunk-000/file-000.parquet"
SECOND = "data/chunk-000/file-001.parquet"
VIDEO = f"videos/{CAMERA}/chunk-000/file-001.mp4"


class OneByOne(LeRobotReader):
    def in_bulk(self):
        return None


@pytest.fixture(scope="module")
def tidy(tmp_path_factory):
    root = tmp_path_factory.mktemp("tidy")
    return fakes.write_lerobot(root, fakes.numbered(LENGTHS), video={}, per_file=3)


def cell(name, column, row, value, kind=None):
    def edit(root):
        table = pq.read_table(root / name)
        values = table[column].to_pylist()
        values[row] = value
        place = table.column_names.index(column)
        pq.write_table(table.set_column(place, column, pa.array(values, kind)), root / name)

    return edit


def rows(name, places):
    return lambda root: pq.write_table(pq.read_table(root / name).take(places), root / name)


def without(name, column):
    return lambda root: pq.write_table(pq.read_table(root / name).drop(column), root / name)


def info(**changes):
    return lambda root: fakes.edit_json(root / "meta/info.json", **changes)


FAULTS = {
    "none": lambda root: None,
    "stored splits": info(splits={"train": "0:7", "val": "6:8", "test": f"8:{10**30}"}),
    "a template by episode": info(data_path="data/{episode_index}.parquet"),
    "a wrong template": info(video_path="{camera}.mp4"),
    "a wrong length": cell(TABLE, "length", 4, 6),
    "a wrong first length": cell(TABLE, "length", 0, 5),
    "no steps": cell(TABLE, "length", 4, 0),
    "a wrong file": cell(TABLE, "data/file_index", 4, 0),
    "no file named": cell(TABLE, "data/file_index", 4, None),
    "no span": cell(TABLE, f"videos/{CAMERA}/from_timestamp", 4, None),
    "a late span": cell(TABLE, f"videos/{CAMERA}/from_timestamp", 4, 0.2),
    "another's video": cell(TABLE, f"videos/{CAMERA}/file_index", 4, 0),
    "no spans": without(TABLE, f"videos/{CAMERA}/from_timestamp"),
    "an unlisted episode": rows(TABLE, [0, 1, 2, 3, 5, 6, 7, 8]),
    "no data file": lambda root: (root / SECOND).unlink(),
    "no first file": lambda root: (root / "data/chunk-000/file-000.parquet").write_text("cut"),
    "episodes in another order": rows(SECOND, [*range(12, 16), *range(12)]),
    "an episode in two pieces": rows(SECOND, [*range(1, 16), 0]),
    "rows that go back": rows(SECOND, [1, 0, *range(2, 16)]),
    "no column": without(SECOND, ACTION),
    "a ragged row": cell(SECOND, ACTION, 6, [1.0]),
    "NaN": cell(SECOND, STATE, 6, [float("nan")] * len(fakes.state(0, np.arange(1))[0])),
    "a fraction among whole numbers": cell(SECOND, "index", 6, 0.5),
    "an unknown task": cell(SECOND, "task_index", 6, 7),
    "a blank task": cell("meta/tasks.parquet", "task", 0, " "),
    "no tasks": lambda root: (root / "meta/tasks.parquet").unlink(),
    "no video": lambda root: (root / VIDEO).unlink(),
    "a short video": lambda root: fakes.write_numbered_video(root / VIDEO, range(15)),
    "a smaller video": lambda root: fakes.write_video(root / VIDEO, np.zeros((16, 8, 8, 3), "u1")),
}
OPTIONS = [{}, {"skip_broken": True, "max_episodes": 7, "default_task": "any"}]
CHOICES = {"exclude": [1, 4], "keys": {STATE: [f"{ACTION}[1]", STATE]}, "shift": {ACTION: 2}}


def tried(work):
    try:
        return work()
    except DatasetError as error:
        return str(error)


def outcome(reader, root, cache, **options):
    feed = Feed(reader, root, cache_dir=cache, **options)
    if isinstance(data := tried(lambda: feed.data), str):
        return data

    def steps(name):
        return [(own.dtype, own.tolist()) for *_, own in data.blocks(name)]

    return {
        "entries": [(e.id, e.split, e.episode) for e in data.entries],
        "steps": {
            name: tried(lambda name=name: steps(name))
            for name in (STATE, ACTION, TASK, "index", *data.cameras)
        },
        "state": tried(feed.state_dict),
        "table": tried(lambda: feed.plain_table().columns),
        "said": (data.skipped, [r.remarks for r in data.readers]),
    }


@pytest.mark.parametrize("fault", FAULTS)
def test_both_roads_agree(tidy, tmp_path, fault):
    FAULTS[fault](root := shutil.copytree(tidy, tmp_path / "data"))
    for options in OPTIONS + [CHOICES] * (fault in ("none", "episodes in another order")):
        expected = outcome(OneByOne, root, tmp_path / "slow", **options)
        assert outcome(LeRobotReader, root, tmp_path / "quick", **options) == expected


def test_a_later_start_gives_what_the_first_did(tmp_path):
    root = fakes.write_lerobot(tmp_path / "data", fakes.episodes([2, 3] * 40, 0), per_file=50)
    expected = outcome(OneByOne, root, tmp_path / "slow")
    assert [outcome(LeRobotReader, root, tmp_path / "quick") for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize("fault", ["none", "no file named", "no span", "a late span", "no tasks"])
def test_a_table_in_arrays_says_what_its_rows_do(tidy, tmp_path, fault):
    FAULTS[fault](root := shutil.copytree(tidy, tmp_path / "data"))
    expected = outcome(LeRobotReader, root, tmp_path / "cache")
    rows(TABLE, [1, 0, *range(2, 9)])(root)
    assert LeRobotReader(root).in_bulk() is None
    assert outcome(LeRobotReader, root, tmp_path / "cache") == expected


def test_only_doubtful_episodes_are_looked_at_one_by_one(tidy, tmp_path):
    root = shutil.copytree(tidy, tmp_path / "data")
    FAULTS["a wrong file"](root)
    fakes.write_numbered_video(root / VIDEO.replace("001", "002"), range(14))
    entries = Feed("lerobot", root).data.entries
    assert np.flatnonzero(~entries.is_vouched).tolist() == [4]
    assert entries.unchecked(ACTION).tolist() == [4]
    assert entries.unchecked(CAMERA).tolist() == [4, 6, 7, 8]
    bulk, first = entries.origins[0].bulk, np.arange(1)
    assert bulk.read(first, ACTION).tolist() == fakes.action(0, np.arange(4)).tolist()
    assert bulk.text_runs(first, TASK) == [("task 0", 4)]


@pytest.mark.parametrize("names", [("b", "a10", "a9"), ("a01", "a1")])
def test_several_roots_come_in_natural_order(tidy, tmp_path, names):
    roots = [shutil.copytree(tidy, tmp_path / name) for name in names]
    options = {"cameras": [], "max_episodes": 17}
    expected = outcome(OneByOne, roots, tmp_path / "slow", **options)
    assert outcome(LeRobotReader, roots, tmp_path / "quick", **options) == expected


def test_a_subclass_is_not_passed_by(tidy):
    class Doubling(LeRobotReader):
        def read(self, episode, key, steps, out):
            super().read(episode, key, steps, out)
            out *= 2

    found = Feed(Doubling, tidy, cameras=[]).data.gather(ACTION, np.array([1]), np.array([[2]]))
    assert found[0].tolist() == (2 * fakes.action(1, np.array([2]))).tolist()


def test_a_worker_gets_the_frames_of_episodes_that_were_never_described(tidy):
    data = Feed("lerobot", tidy).data
    data.column(CAMERA)
    frames = pickle.loads(pickle.dumps(data)).gather(CAMERA, np.array([7]), np.array([[0, 5]]))
    assert list(fakes.frame_numbers(frames[0])) == [sum(LENGTHS[:7]), sum(LENGTHS[:7]) + 5]

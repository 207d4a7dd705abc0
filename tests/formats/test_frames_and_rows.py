"""A frame is served only if it provably belongs to its row. Each frame spells its number."""

import shutil

import av
import fakes
import numpy as np
import pytest
import torch
from helpers import CAMERA, all_samples, pixels
from hypothesis import given, settings
from hypothesis import strategies as st

from robofeed.datamodules import create
from robofeed.episodes import DatasetError

TABLE = "meta/episodes/chunk-000/file-000.parquet"


def served(root, name="lerobot", **options):
    return fakes.frame_numbers(pixels(all_samples(name, root, **options)[CAMERA][:, 0])).tolist()


def own_video(root, rows, frames, **options):
    """One episode of v2.1, with rows at these steps of 1/30 s."""
    fakes.write_lerobot(root, fakes.numbered([len(rows)]), "v2.1", {}, info=options.pop("info", ()))
    fakes.edit_table(next(root.rglob("*.parquet")), timestamp=np.float32(rows) / 30)
    fakes.write_numbered_video(next(root.rglob("*.mp4")), frames, **options)
    return root


def shared_video(root, lengths, spans, frames, **options):
    """v3.0, with spans in steps of 1/30 s."""
    fakes.write_lerobot(root, fakes.numbered(lengths), video={})
    starts, ends = ([t if t is None else t / 30 for t in side] for side in zip(*spans, strict=True))
    columns = {"from_timestamp": starts, "to_timestamp": ends if any(ends) else None}
    fakes.edit_table(root / TABLE, **{f"videos/{CAMERA}/{k}": v for k, v in columns.items()})
    fakes.write_numbered_video(next(root.rglob("*.mp4")), frames, **options)
    return root


@pytest.mark.parametrize(
    ("rows", "frames", "options", "expected"),
    [
        ([5, 9, 10, 70], 4, {"rate": 7}, [0, 1, 2, 3]),
        ([0, 3, 6], 9, {"info": {"fps": 10}}, [0, 3, 6]),
        ([2, 3, 4], 7, {}, [2, 3, 4]),
        ([0, 1, 4, 5], 6, {}, [0, 1, 4, 5]),
        ([0, 1, 2], 6, {"rate": 60}, [0, 2, 4]),
        ([0, 1.3, 1.8], 4, {}, [0, 1, 2]),
        ([0, 1, 2], 4, {"times": [90, 91, 92, 93]}, [0, 1, 2]),
        ([91, 92, 93], 4, {"times": [90, 91, 92, 93]}, [1, 2, 3]),
        ([0, 1, 5], 4, {"times": [0, 1, 4, 5]}, [0, 1, 3]),
    ],
    ids="counted thinned trimmed idle_removed faster jitter late both_late gap".split(),  # noqa: SIM905
)
def test_an_episodes_own_video_is_counted_or_matched_by_time(
    tmp_path, rows, frames, options, expected
):
    root = own_video(tmp_path, rows, range(frames), **options)
    assert served(root) == served(root) == expected


@pytest.mark.parametrize(
    ("rows", "times", "found"),
    [
        (range(5), [0, 1, 2, 3], "4 frames, and none within 0.016 s for row 4 at 0.133 s"),
        (range(5), [0, 1, 3, 4], "none within 0.016 s for row 2"),
        (range(5), [0, 2, 4], "none within 0.016 s for row 1"),
        ([0, 0, 0], [0, 1, 2, 3], "no new one for row 1"),
        ([0, 1, 1.4, 3, 4], [0, 1, 3, 4], "no new one for row 2"),
        ([40, 41], [0, 1, 2], "none within 0.016 s for row 0"),
        ([2, 3], [2, 3, 4, 5, 6], "may count from then or from 0"),
        (range(4), [0, 1, 1.001, 2, 3], "several for row 1"),
    ],
)
def test_what_fits_neither_way_fails_at_setup(tmp_path, rows, times, found):
    muxer = {"format": "matroska"} if "several" in found else {}
    own_video(tmp_path, rows, range(len(times)), times=times, muxer=muxer, bf="0")
    with pytest.raises(
        DatasetError, match=f"000000.mp4: episode 0: expected a frame for each.*{found}"
    ):
        create("lerobot", root=tmp_path).setup("fit")
    assert len(all_samples("lerobot", tmp_path, cameras=[])["action"]) == len(rows)


SHARED = {
    "pauses": ([(0, 3), (9, 12), (20, 23)], [0, 1, 2, 9, 10, 11, 20, 21, 22], "012", range(9)),
    "pauses, no ends": (
        [(0, None), (9, None), (20, None)],
        [0, 1, 2, 9, 10, 11, 20, 21, 22, 30],
        "012",
        range(9),
    ),
    "counted spans at another rate": ([(0, 3), (3, 6), (6, 9)], range(0, 18, 2), "012", range(9)),
    "a short span": ([(0, 2), (2, 5), (5, 8)], range(8), "12", range(2, 8)),
    "a short span, no ends": ([(0, None), (2, None), (5, None)], range(8), "12", range(2, 8)),
    "a long span": ([(0, 5), (5, 8), (8, 11)], range(11), "012", [0, 1, 2, *range(5, 11)]),
    "a dropped frame": (
        [(0, 3), (3, 6), (6, 9)],
        [0, 1, 2, 3, 5, 6, 7, 8],
        "02",
        [0, 1, 2, 5, 6, 7],
    ),
    "the first frame dropped": ([(0, 3), (3, 6), (6, 9)], range(1, 9), "12", range(2, 8)),
    "a gap and a spare frame": (
        [(0, 3), (3, 6), (6, 10)],
        [0, 1, *range(3, 10)],
        "12",
        range(2, 8),
    ),
    "no end in sight": ([(0, 3), (3, 6), (6, np.inf)], range(10), "012", range(9)),
    "a short file": ([(0, 3), (3, 6), (6, 9)], range(8), "01", range(6)),
    "an overlap": ([(0, 3), (2, 5), (5, 8)], range(8), "12", range(2, 8)),
    "an overlap that leaves frames over": ([(0, 3), (3, 6), (5, 8)], range(9), "0", range(3)),
    "long spans that overlap": ([(0, 3), (3, 8), (6, 11)], range(11), "0", range(3)),
    "starts that ignore spare frames": ([(0, 3), (3, 8), (6, 9)], range(11), "0", range(3)),
    "ends at the file's end": ([(0, 9), (3, 9), (6, 9)], range(9), "012", range(9)),
    "ends a frame late": (
        [(0, 5), (4, 9), (8, 13)],
        range(12),
        "012",
        [0, 1, 2, 4, 5, 6, 8, 9, 10],
    ),
    "ends that count the next frame in": ([(0, 4), (3, 7), (6, 10)], range(10), "012", range(9)),
    "one start twice": ([(0, 3), (3, 6), (3, 6)], range(9), "0", range(3)),
    "ends that mark the last frame": ([(0, 2), (3, 5), (6, 8)], range(10), "012", range(9)),
    "a late start": ([(0, 3), (4, 7), (7, 10)], range(2, 12), "012", [0, 1, 2, *range(4, 10)]),
    "late spans too": ([(50, 53), (53, 56), (56, 59)], range(50, 59), "012", range(9)),
    "a null": ([(0, 3), (None, None), (6, 9)], range(9), "02", [0, 1, 2, 6, 7, 8]),
}


@pytest.mark.parametrize("case", SHARED)
def test_spans_in_a_shared_video(tmp_path, case):
    spans, times, sound, expected = SHARED[case]
    root = shared_video(tmp_path, [3, 3, 3], spans, range(len(times)), times=times)
    assert create("lerobot", root=root, skip_broken=True).episodes == list(sound)
    assert served(root, skip_broken=True) == served(root, include=list(sound)) == list(expected)
    if len(sound) < 3:
        with pytest.raises(DatasetError, match=r"episode \d: expected (a frame|its place)"):
            create("lerobot", root=root).setup("fit")


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.integers(1, 4), st.booleans(), st.integers(0, 2)), min_size=1, max_size=4
    ),
    st.booleans(),
)
def test_an_encoder_that_drops_frames_spoils_only_their_episodes(
    tmp_path_factory, episodes, keeps_gaps
):
    lengths, spans, frames, times, sound, now = [2], [(0, 2)], [0, 1], [0, 1], [0, 1], 2
    for length, drops_one, pause in episodes:
        own = list(range(sum(lengths), sum(lengths) + length + 1))
        kept = own[:1] + own[2:] if drops_one else own
        steps = [number - own[0] for number in kept] if keeps_gaps else range(len(kept))
        spans.append((now := now + pause, now + (len(own) if keeps_gaps else len(kept))))
        times += [now + step for step in steps]
        lengths, frames, now = [*lengths, len(own)], frames + kept, spans[-1][1]
        sound += own * (not drops_one)
    root = shared_video(tmp_path_factory.mktemp("data"), lengths, spans, frames, times=times)
    assert served(root, skip_broken=True) == sound


def test_without_spans_a_shared_video_must_have_just_the_rows_of_its_data_file(tmp_path):
    fakes.write_lerobot(tmp_path, fakes.numbered([3, 3]), video={}, drop=("videos/",))
    fakes.write_numbered_video(next(tmp_path.rglob("*.mp4")), range(7))
    with pytest.raises(
        DatasetError, match="7 frames for the 6 rows of file-000.parquet, and no spans"
    ):
        create("lerobot", root=tmp_path).setup("fit")


def test_an_episode_without_a_span_gets_no_video_that_another_files_episodes_have(tmp_path):
    fakes.write_lerobot(tmp_path, fakes.numbered([3, 3, 3]), video={}, per_file=2)
    fakes.write_numbered_video(tmp_path / f"videos/{CAMERA}/chunk-000/file-000.mp4", range(3))
    fakes.write_numbered_video(tmp_path / f"videos/{CAMERA}/chunk-000/file-001.mp4", range(3, 6))
    table, prefix = tmp_path / "meta/episodes/chunk-000/file-000.parquet", f"videos/{CAMERA}"
    later, fps = (
        shutil.copy(table, table.with_stem("file-001")),
        create("lerobot", root=tmp_path).data.traits.fps,
    )
    spans = {
        "chunk_index": [0, 0],
        "file_index": [0, 1],
        "from_timestamp": [0.0] * 2,
        "to_timestamp": [3 / fps] * 2,
    }
    fakes.edit_table(later, slice(2, 3), **{f"{prefix}/{name}": None for name in spans})
    fakes.edit_table(table, slice(2), **{f"{prefix}/{name}": own for name, own in spans.items()})
    with pytest.raises(DatasetError, match="episode 2: .*no span, and that of episode 1"):
        served(tmp_path)
    assert served(tmp_path, skip_broken=True) == list(range(6))


def test_a_video_of_another_size_fails_at_setup(tmp_path):
    fakes.write_lerobot(tmp_path, fakes.numbered([2, 2]), "v2.1", {})
    fakes.write_video(next(tmp_path.rglob("*1.mp4")), [fakes.numbered_frame(0, (16, 32))] * 2)
    with pytest.raises(
        DatasetError, match=r"1.mp4: frame size: expected \(32, 64\).*found \(16, 32\)"
    ):
        create("lerobot", root=tmp_path).setup("fit")


def test_a_broken_first_video_spoils_only_its_episode(tmp_path):
    fakes.write_lerobot(tmp_path, fakes.numbered([2, 2]), "v2.1", {})
    next(tmp_path.rglob("*0.mp4")).write_bytes(b"")
    assert served(tmp_path, skip_broken=True) == [2, 3]


def test_a_video_that_is_replaced_during_a_run_is_an_error(tmp_path):
    module = create("lerobot", root=own_video(tmp_path, range(3), range(3)))
    module.setup("fit")
    fakes.write_numbered_video(next(tmp_path.rglob("*.mp4")), [7, 8, 9])
    with pytest.raises(
        DatasetError, match="mp4: file: expected the one that this run started with"
    ):
        list(module.predict_dataloader())
    assert served(tmp_path, cache_frames=True) == [7, 8, 9]
    fakes.write_numbered_video(next(tmp_path.rglob("*.mp4")), [4, 5, 6])
    assert served(tmp_path, cache_frames=True) == [4, 5, 6]


def test_a_real_robots_rows_go_by_their_own_times(tmp_path):
    rows = [[0, 1, 2], [0, 1, 3], [0, 1, 2], [0, 1, 2], [0, 1, 2]]
    videos = [range(9), range(10), range(3), range(5), [0, 1, 5, 6, 7]]
    extra = {"data/timestamp": 1.7e9 + np.ravel(rows) / 10}
    fakes.write_zarr(
        tmp_path / "replay_buffer.zarr", fakes.episodes([3] * 5, cameras=0), extra=extra
    )
    for episode, times in enumerate(videos):
        fakes.write_numbered_video(tmp_path / f"videos/{episode}/0.mp4", times, times=times)
    assert served(tmp_path, "zarr", skip_broken=True) == [0, 3, 6, 0, 3, 9, 0, 1, 2]
    with pytest.raises(DatasetError, match="3/0.mp4.*5 frames, and none within 0.049 s for row 2"):
        create("zarr", root=tmp_path).setup("fit")


def test_a_trajectorys_video_has_its_steps_or_is_padded_as_its_tensors(tmp_path):
    fakes.write_trajectory(tmp_path, fakes.episodes([2, 2, 2, 4], cameras=0))
    assert torch.load(tmp_path / "states.pth").shape[1] == 4
    for episode, frames in enumerate([4, 3, 1, 4]):
        fakes.write_numbered_video(tmp_path / f"obses/episode_{episode:03d}.mp4", range(frames))
    assert served(tmp_path, "trajectory", skip_broken=True) == [0, 1, 0, 1, 2, 3]
    with pytest.raises(
        DatasetError, match="001.mp4: frames: expected 2, one for each step, found 3"
    ):
        create("trajectory", root=tmp_path).setup("fit")


def test_a_real_robots_tolerance_is_each_episodes_own(tmp_path):
    extra = {"data/timestamp": np.array([0, 600, 603, 606]) / 30}
    fakes.write_zarr(
        tmp_path / "replay_buffer.zarr", fakes.episodes([1, 3], cameras=0), extra=extra
    )
    for episode in (0, 1):
        fakes.write_numbered_video(tmp_path / f"videos/{episode}/0.mp4", range(5))
    assert served(tmp_path, "zarr", skip_broken=True) == [0]


def test_a_video_whose_first_keyframe_is_gone_fails_at_setup(tmp_path):
    own_video(tmp_path / "data", range(9), range(9))
    whole = fakes.write_numbered_video(
        tmp_path / "whole.mp4", range(12), gop=6, bf="0", sc_threshold="0"
    )
    with av.open(str(whole)) as source, av.open(str(next(tmp_path.rglob("*0.mp4"))), "w") as cut:
        stream = cut.add_stream_from_template(source.streams.video[0])
        for packet in list(source.demux())[3:-1]:
            packet.stream = stream
            cut.mux(packet)
    with pytest.raises(DatasetError, match="expected frames that decode.*frame 0 does not"):
        create("lerobot", root=tmp_path / "data").setup("fit")


def test_spans_that_are_stale_after_a_cut_serve_no_other_episodes_frames(tmp_path):
    shared_video(tmp_path, [4, 6, 7, 8], [(0, 4), (9, 15), (15, 22), (22, 30)], range(25))
    with pytest.raises(
        DatasetError, match="episode 1: .*from frame 9, where the rows before it count 4"
    ):
        served(tmp_path)
    assert served(tmp_path, skip_broken=True) == [0, 1, 2, 3]


def test_rows_whose_times_go_back_are_refused_without_a_frame_index_too(tmp_path):
    path = next(own_video(tmp_path, [0, 2, 1, 3], range(4)).rglob("*.parquet"))
    fakes.edit_table(path, frame_index=None)
    with pytest.raises(DatasetError, match="rows that repeat or go back"):
        served(tmp_path)


@pytest.mark.parametrize("frames", [5, 6, 7])
def test_spans_that_count_other_frames_than_there_are_get_a_warning(tmp_path, caplog, frames):
    assert served(shared_video(tmp_path, [3, 3], [(0, 3), (3, 6)], range(frames)), include=[0]) == [
        0,
        1,
        2,
    ]
    assert (f"has {frames} frames for 6 rows" in caplog.text) == (frames != 6)

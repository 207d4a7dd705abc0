"""Frames by their number, and their colours, in the containers and codecs that people use."""

import av
import fakes
import numpy as np
import pytest
from helpers import open_under
from hypothesis import given
from hypothesis import strategies as st

from robofeed.episodes import DatasetError
from robofeed.storage import mp4
from robofeed.storage.decoders import Track, borrowed
from robofeed.storage.notes import Notes
from robofeed.storage.runs import Runs, to_runs
from robofeed.storage.video import Video
from robofeed.storage.video_writer import scheduling_kept

COUNT = 40
UNEVEN = np.cumsum(np.random.default_rng(0).integers(1, 4, COUNT))
REPEATED = np.arange(COUNT) - 0.999 * np.isin(np.arange(COUNT), [1, 11, 12, 24, 39])
B_FRAMES = {"gop": 12, "bf": "3", "b_strategy": "0", "sc_threshold": "0"}
OPEN_GROUPS = {"gop": 12, "x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
MPEG4 = {"codec": "mpeg4", "gop": 12, "qmax": "2", "bf": "2"}


def muxed(**options):
    return {"muxer": {"options": options}}


IN_TABLES = {
    "plain": {},
    "b-frames": B_FRAMES,
    "open groups": OPEN_GROUPS,
    "mpeg4": MPEG4,
    "av1": {"codec": "libsvtav1", "preset": "8", "crf": "15"},
    "uneven": B_FRAMES | {"times": UNEVEN},
    "late": B_FRAMES | {"times": 100.3 + np.arange(COUNT)},
    "index first": B_FRAMES | muxed(movflags="faststart"),
    "no edit list": B_FRAMES | muxed(use_editlist="0"),
    "negative offsets": B_FRAMES | muxed(movflags="negative_cts_offsets"),
}
OTHERS = {
    "fragments.mp4": B_FRAMES | muxed(movflags="frag_keyframe+empty_moov"),
    "short fragments.mp4": muxed(movflags="frag_keyframe+empty_moov"),
    "uneven.mkv": B_FRAMES | {"times": UNEVEN},
    "repeated.mkv": {"gop": 12, "bf": "0", "times": REPEATED},
    "repeated among b-frames.mkv": B_FRAMES
    | {"times": np.arange(COUNT) - 0.999 * (np.arange(COUNT) == 17)},
    "plain.avi": MPEG4 | {"bf": "0"},
    "mpeg4.avi": MPEG4,
    "b-frames.avi": B_FRAMES,
    "open groups.avi": OPEN_GROUPS,
}


@pytest.mark.parametrize("name", [*(f"{name}.mp4" for name in IN_TABLES), *OTHERS])
def test_any_frames_in_any_order(tmp_path, name):
    options = OTHERS.get(name) or IN_TABLES[name.removesuffix(".mp4")]
    path = fakes.write_numbered_video(tmp_path / name, range(COUNT), **options)
    for _ in ("first start", "later start"):
        video, out = Video(path, Notes(tmp_path)), np.empty((2, 32, 64, 3), np.uint8)
        assert (len(video), video.size) == (COUNT, (32, 64))
        random = np.random.default_rng(0)
        for numbers in np.stack([random.permutation(COUNT) for _ in range(2)], 1).repeat(2, 0):
            video.read_into(numbers, out)
            assert fakes.frame_numbers(out).tolist() == numbers.tolist()


@pytest.mark.parametrize("name", IN_TABLES)
def test_an_mp4s_tables_say_what_its_packets_do_without_them(tmp_path, name):
    path = fakes.write_numbered_video(tmp_path / "clip.mp4", range(COUNT), **IN_TABLES[name])
    with av.open(str(path)) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
        tick = float(container.streams.video[0].time_base)
    content = bytearray(path.read_bytes())
    for packet in packets:
        content[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    path.write_bytes(content)
    tables = mp4.read_tables(path)
    assert tables.times.tolist() == [packet.pts for packet in packets]
    assert (tables.starts.tolist(), tables.lengths.tolist()) == tuple(
        [getattr(packet, fact) for packet in packets] for fact in ("pos", "size")
    )
    assert tables.key_times.tolist() == [packet.pts for packet in packets if packet.is_keyframe]
    assert (tables.size, tables.tick, len(Video(path, Notes(tmp_path)))) == ((32, 64), tick, COUNT)


@given(st.lists(st.sampled_from([1, 1, 1, 2, 7])), st.integers(0, 3))
def test_runs_give_the_numbers_that_they_stand_for(gaps, first):
    numbers = (first + np.cumsum([0, *gaps])).tolist()[: len(gaps)]
    runs = Runs(to_runs(np.array(numbers, np.int64)))
    assert [runs[place] for place in range(len(numbers))] == numbers
    for number in range(-1, first + sum(gaps) + 2):
        assert runs.floor(number) == max((n for n in numbers if n <= number), default=None)


def test_frames_that_an_edit_list_hides_do_not_count(tmp_path):
    path = fakes.write_numbered_video(tmp_path / "cut.mp4", range(12), gop=12, times=range(-3, 9))
    video, out = Video(path, Notes(tmp_path)), np.empty((2, 32, 64, 3), np.uint8)
    video.read_into(np.array([8, 0]), out)
    assert (len(video), fakes.frame_numbers(out).tolist()) == (9, [11, 3])


def test_damaged_tables_never_raise_another_error(tmp_path):
    path = fakes.write_numbered_video(tmp_path / "clip.mp4", range(9), **B_FRAMES)
    whole, random, outcomes = path.read_bytes(), np.random.default_rng(0), set()
    for trial in range(200):
        content = bytearray(whole)
        content[random.integers(whole.index(b"moov") - 4, len(whole))] = random.choice([0, 1, 255])
        (copy := tmp_path / f"{trial}.mp4").write_bytes(content)
        try:
            outcomes.add(len(Video(copy, Notes(tmp_path))))
        except DatasetError:
            outcomes.add("refused")
    assert {9, "refused"} <= outcomes


@pytest.mark.parametrize("codec", ["libx264", "libsvtav1"])
@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize(
    ("matrix", "red", "blue"),
    [(2, 0.299, 0.114), (6, 0.299, 0.114), (1, 0.2126, 0.0722), (9, 0.2627, 0.0593)],
    ids=["untagged", "601", "709", "2020"],
)
def test_colours_follow_the_streams_matrix_and_range(
    tmp_path, matrix, red, blue, is_full_range, codec
):
    rgb = np.array([200, 40, 90])
    luma = rgb @ [red, 1 - red - blue, blue]
    yuv = np.array([luma, (rgb[2] - luma) / (2 - 2 * blue), (rgb[0] - luma) / (2 - 2 * red)])
    levels = yuv + [0, 128, 128] if is_full_range else yuv * [219, 224, 224] / 255 + [16, 128, 128]  # noqa: RUF005
    planes = np.repeat(levels.round().astype(np.uint8), [4096, 1024, 1024]).reshape(96, 64)
    with scheduling_kept(), av.open(str(tmp_path / "clip.mp4"), "w") as container:
        stream = container.add_stream(codec, 30, {"crf": "2"})
        stream.width = stream.height = 64
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        for each in (frame, stream.codec_context):
            each.colorspace, each.color_range = matrix, 1 + is_full_range
        container.mux([*stream.encode(frame), *stream.encode()])
    out = np.empty((1, 64, 64, 3), np.uint8)
    Video(tmp_path / "clip.mp4", Notes(tmp_path)).read_into(np.array([0]), out)
    assert np.abs(out - rgb).max() <= 2


def test_a_whole_video_of_another_kind_is_not_called_cut(tmp_path):
    path = fakes.write_numbered_video(tmp_path / "clip.mp4", range(4), muxer={"format": "mpegts"})
    with pytest.raises(
        DatasetError, match="expected a video in an MP4, Matroska or AVI file"
    ) as error:
        len(Video(path, Notes(tmp_path)))
    assert "Copy it again" not in str(error.value)


@pytest.mark.parametrize("name", ["open groups", "av1", "mpeg4"])
def test_files_that_are_encoded_alike_share_a_few_decoders(tmp_path, name):
    kinds = [IN_TABLES[name], {"bf": "0", "coder": "0", "qp": "9"}]
    videos = [
        Video(
            fakes.write_numbered_video(
                tmp_path / f"{n}.mp4", range(8 * n, 8 * n + 14 + n % 3), **kinds[n % 5 == 0]
            ),
            Notes(tmp_path),
        )
        for n in range(30)
    ]
    out = np.empty((2, 32, 64, 3), np.uint8)
    for n, *numbers in np.random.default_rng(0).integers(0, (30, 14, 14), (300, 3)):
        videos[n].read_into(np.array(numbers), out)
        assert fakes.frame_numbers(out).tolist() == [8 * n + number for number in numbers]
    assert len(open_under(tmp_path)) <= 12


def test_two_readers_of_one_file_each_go_on_with_their_own_decoder(tmp_path, monkeypatch):
    path = fakes.write_numbered_video(tmp_path / "clip.mp4", range(40), gop=20, sc_threshold="0")
    video, out, seeks = Video(path, Notes(tmp_path)), np.empty((1, 32, 64, 3), np.uint8), []
    packets_from = Track.packets_from
    monkeypatch.setattr(Track, "packets_from", lambda t, k: seeks.append(k) or packets_from(t, k))
    with borrowed(video._track) as busy:
        busy.frame(video._track, 0)
        video.read_into(np.array([20]), out)
    for number in (21, 1, 22, 2, 23, 3):
        video.read_into(np.array([number]), out)
        assert fakes.frame_numbers(out).tolist() == [number]
    assert seeks == [0, 20]


def test_frames_between_chunks_of_sound(tmp_path):
    with av.open(str(tmp_path / "clip.mp4"), "w") as container:
        pictures, sound = container.add_stream("libx264", 10), container.add_stream("aac", 8000)
        pictures.height, pictures.width = 32, 64
        for number in range(COUNT):
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 800), "f4"), "fltp", "mono")
            samples.sample_rate, samples.pts = 8000, 800 * number
            container.mux(pictures.encode(av.VideoFrame.from_ndarray(fakes.numbered_frame(number))))
            container.mux(sound.encode(samples))
        container.mux([*pictures.encode(), *sound.encode()])
    tables, out = mp4.read_tables(tmp_path / "clip.mp4"), np.empty((COUNT, 32, 64, 3), np.uint8)
    assert (np.diff(tables.starts) > tables.lengths[:-1]).any()
    Video(tmp_path / "clip.mp4", Notes(tmp_path)).read_into(np.arange(COUNT), out)
    assert fakes.frame_numbers(out).tolist() == list(range(COUNT))


def test_av1_gives_the_containers_pixels_without_a_file_held_open(tmp_path):
    path = fakes.write_numbered_video(tmp_path / "clip.mp4", range(9), **IN_TABLES["av1"])
    with av.open(str(path)) as container:
        expected = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()])
    numbers, out = np.array([7, 0, 3, 8]), np.empty((4, 32, 64, 3), np.uint8)
    Video(path, Notes(tmp_path)).read_into(numbers, out)
    assert (out == expected[numbers]).all()
    assert open_under(path) == []


def test_a_frame_that_the_end_of_an_avi_cuts_does_not_count(tmp_path):
    frames = list(np.random.default_rng(0).integers(0, 255, (6, 64, 64, 3), np.uint8))
    path = fakes.write_video(tmp_path / "clip.avi", frames, gop=1)
    path.write_bytes(path.read_bytes()[:-900])
    assert len(Video(path, Notes(tmp_path))) == 5

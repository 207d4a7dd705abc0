"""Raw, compressed and video images in MCAP files."""

import os
from pathlib import Path

import av
import cv2
import fakes
import numpy as np
import pytest
import stores
from fakes.mcap import COMMANDS, compressed, numbers, packets_of, protobuf, raw, timed, write_file
from helpers import all_samples, assert_same, everything, pixels
from mcap.writer import CompressionType

from robofeed.datamodules import McapDataModule
from robofeed.episodes import DatasetError

TOP = "observation.images.top"
RGB = fakes.frame(3, 11)
FLAT = np.full((12, 16, 3), (200, 100, 30), np.uint8)
DEPTH = (np.arange(12 * 16).reshape(12, 16) * 300).astype(np.uint16)
# The H.265 encoder damages memory if frames are narrower than its blocks of 64.
FRAMES = [np.roll(np.tile(fakes.SCENE[:32, :32], (2, 4, 1)), step, axis=1) for step in range(22)]


def write(folder, images, topic="/camera/top/color/image_raw", **options):
    commands = timed(COMMANDS, [numbers([step]) for step in range(len(images))])
    return write_file(folder / "a.mcap", commands + timed(topic, images), **options)


def episode_of(path, **options):
    return McapDataModule(path, **options).episode("a.mcap")


def png(image):
    return cv2.imencode(".png", image)[1].tobytes()


def mosaic(pattern):
    return np.tile(FLAT[0, 0, ["rgb".index(c) for c in pattern]].reshape(2, 2), (6, 8))


def decoded(packets, format="h264"):
    """By FFmpeg's own parser, from the packets end to end."""
    Path(f"all.{format}").write_bytes(b"".join(packets))
    with av.open(f"all.{format}") as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def video(packets, format="h264"):
    return [protobuf("Video", data=packet, format=format) for packet in packets]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (raw(RGB, padding=5), RGB),
        (raw(RGB[..., ::-1], "bgr8", padding=2), RGB),
        (raw(np.dstack([RGB, RGB[..., 0]]), "rgba8"), RGB),
        (raw(np.dstack([RGB[..., ::-1], RGB[..., 0]]), "bgra8"), RGB),
        (raw(RGB[..., 1], "mono8", padding=1), RGB[..., [1, 1, 1]]),
        *((raw(mosaic(p), f"bayer_{p}8"), FLAT) for p in ("rggb", "bggr", "gbrg", "grbg")),
        (compressed(png(mosaic("grbg")), "bayer_grbg8; png compressed "), FLAT),
        # In BT.601, Y = 81, U = 90 and V = 240 are red.
        (raw(np.tile(np.uint8([[90, 81], [240, 81]]), (12, 8, 1)), "yuv422"), [254, 0, 0]),
        (raw(np.tile(np.uint8([[81, 90], [81, 240]]), (12, 8, 1)), "yuv422_yuy2"), [254, 0, 0]),
        (compressed(png(RGB[..., ::-1]), "png"), RGB),
        (compressed(png(RGB[..., ::-1]), "rgb8; png compressed bgr8"), RGB),
        (compressed(png(RGB), "rgb8; png compressed rgb8"), RGB),
        (compressed(png(RGB[..., 1]), "mono8; png compressed "), RGB[..., [1, 1, 1]]),
        (compressed(fakes.jpeg(RGB)), cv2.imdecode(fakes.jpeg(RGB), cv2.IMREAD_COLOR_RGB)),
    ],
)
def test_every_encoding_gives_rgb(tmp_path, message, expected):
    (frame,) = episode_of(write(tmp_path, [message]))[TOP]
    assert frame.shape == RGB.shape and (frame == expected).all()


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (raw(DEPTH, "16UC1", padding=3), DEPTH),
        (raw(DEPTH.astype(">u2"), "mono16", is_bigendian=1), DEPTH),
        (raw(DEPTH / np.float32(8), "32FC1"), DEPTH / np.float32(8)),
        (compressed(bytes(12) + png(DEPTH), "16UC1; compressedDepth png"), DEPTH),
    ],
)
def test_depth_keeps_its_values_and_is_no_camera(tmp_path, message, expected):
    episode = episode_of(write(tmp_path, [message], "/d"), keys={"observation.depth.top": "/d"})
    assert set(episode) == {"action", "observation.depth.top"}
    np.testing.assert_array_equal(episode["observation.depth.top"][0], expected, strict=True)


def test_image_files_are_handed_on_only_if_their_colours_are_the_usual(tmp_path):
    for name, files in {"jpeg": [fakes.jpeg(RGB).tobytes()], "rgb8; jpeg compressed": None}.items():
        data = McapDataModule(write(tmp_path, [compressed(fakes.jpeg(RGB), name)])).data
        found = data.column(TOP).encoded(np.zeros(1, int), np.zeros((1, 1), int))
        assert (found and found.files) == files


@pytest.mark.parametrize(
    ("first", "second", "found"),
    [
        (raw(RGB), raw(RGB[:6]), r"an image of uint8 \(6, 16, 3\)"),
        (raw(RGB), raw(RGB, step=50), "576 bytes for 12 rows of 50"),
        (raw(RGB), raw(RGB, "nv21"), "the encoding 'nv21'"),
        (compressed(fakes.jpeg(RGB)), compressed(fakes.jpeg(RGB)[:-9]), "a JPEG that is cut short"),
    ],
)
def test_a_bad_frame_names_its_step(tmp_path, first, second, found):
    with pytest.raises(DatasetError, match=f"a.mcap: 'camera/top/.*', step 1: .*found {found}"):
        episode_of(write(tmp_path, [first, second]))[TOP]


def test_a_topic_that_changes_its_colour_order_is_refused(tmp_path):
    images = [compressed(fakes.jpeg(RGB), name) for name in ("jpeg", "rgb8; jpeg compressed rgb8")]
    with pytest.raises(DatasetError, match="found two formats"):
        episode_of(write(tmp_path, images, "/top"), keys={TOP: "/top"})


@pytest.mark.parametrize("compression", [CompressionType.NONE, CompressionType.ZSTD])
def test_images_are_read_in_place_from_a_store(tmp_path, compression):
    stores.reach_nothing_else()
    images = [compressed(png(frame[..., ::-1]), "png") for frame in FRAMES]
    write(tmp_path / "bags", images, compression=compression, chunk_size=20_000)
    with stores.Server(stores.Web, folder=tmp_path) as web:
        batch = all_samples("mcap", f"{web.url}/bags", unpack_images=False)
    assert (pixels(batch[TOP][:, 0]) == FRAMES).all()


def test_without_unpack_images_no_frame_is_copied(tmp_path):
    path, sizes, batches = write(tmp_path, list(map(raw, FRAMES)), chunk_size=20_000), [], []
    for unpacks in (False, True):
        batches.append(all_samples("mcap", path, unpack_images=unpacks))
        sizes.append(
            sum(p.stat().st_size for p in Path(os.environ["ROBOFEED_CACHE"]).rglob("*.bin"))
        )
    assert_same(*batches)
    assert 5 * sizes[0] < np.size(FRAMES) < sizes[1]
    (span,) = McapDataModule(path, unpack_images=False).data.column(TOP).spans(0)
    assert span.path == path and span.stop - span.start > path.stat().st_size / 2


@pytest.mark.parametrize(
    ("format", "settings", "is_ros"),
    [
        ("h264", "keyint=4:bframes=0", False),
        ("h264", "keyint=99:bframes=0:slices=2:cqm=jvt", True),
        ("h264", "keyint=5:bframes=0:cabac=0:8x8dct=0:weightp=0", False),
        ("h265", "keyint=4:bframes=0", False),
        ("h265", "keyint=5:bframes=0:open-gop=0:repeat-headers=1", False),
        ("h265", "keyint=99:bframes=0:log2-max-poc-lsb=4", True),
    ],
)
def test_shuffled_video_gives_each_step_its_own_frame(tmp_path, format, settings, is_ros):
    packets = packets_of(FRAMES, settings, format)
    images = (
        [compressed(packet, format) for packet in packets] if is_ros else video(packets, format)
    )
    module = McapDataModule(write(tmp_path, images), val_fraction=0, batch_size=11)
    batch, expected = everything(module.train_dataloader()), decoded(packets, format)
    assert sorted(steps := batch["frame_index"].tolist()) == list(range(22)) != steps
    assert (pixels(batch[TOP][:, 0]) == expected[steps]).all()
    assert (episode_of(tmp_path, fps=10)[TOP] == expected[::3]).all()
    assert (episode_of(tmp_path, fps=60)[TOP] == expected.repeat(2, 0)[:-1]).all()


def test_h264_begins_at_its_first_keyframe_and_its_settings_may_come_once_and_alone(tmp_path):
    packets = packets_of(FRAMES)
    settings = packets[0][: packets[0].index(b"\0\0\1\6")]
    bare = [p[p.index(b"\0\0\1\x65") :] if n % 4 == 0 else p for n, p in enumerate(packets)]
    episode = episode_of(write(tmp_path, video([settings, *bare[1:]])))
    assert episode["action"][:, 0].tolist() == list(range(4, 22))
    assert (episode[TOP] == decoded(packets)[4:]).all()


def test_a_camera_may_have_another_codec_and_size_in_each_episode(tmp_path):
    expected = []
    for number, format in enumerate(["h264", "h265", "h265", "h264"]):
        frames = [frame[:, : 64 + 64 * (number < 2)].copy() for frame in FRAMES[number:][:6]]
        packets = packets_of(frames, format=format)
        write(tmp_path / str(number), video(packets, format))
        expected.append(decoded(packets, format))
    module = McapDataModule(tmp_path)
    for name, frames in zip(module.episodes, expected, strict=True):
        assert (module.episode(name)[TOP] == frames).all()


@pytest.mark.parametrize("format", ["h264", "h265"])
def test_frames_after_a_lost_one_are_never_served(tmp_path, format):
    packets = packets_of(FRAMES, format=format)
    messages = timed("/top", video(packets, format)) + timed(COMMANDS, [numbers([0])] * 22)
    path = write_file(tmp_path / "a.mcap", messages[:5] + messages[6:])
    expected = decoded(packets, format)[[*range(5), 4, 4, 4, *range(8, 22)]]
    assert (episode_of(path)[TOP] == expected).all()
    with pytest.raises(DatasetError, match="step 6 .*expected a frame that can be decoded"):
        episode_of(path, max_age=0.05)[TOP]


@pytest.mark.parametrize("format", ["h264", "h265"])
@pytest.mark.parametrize(("interval", "lost"), [(4, range(6, 10)), (2, range(3, 5))])
def test_a_loss_that_leaves_the_counter_in_step_shows_in_the_times(
    tmp_path, format, interval, lost
):
    packets = packets_of(FRAMES, f"keyint={interval}:bframes=0:scenecut=0:open-gop=0", format)
    messages = timed("/top", video(packets, format)) + timed(COMMANDS, [numbers([0])] * 22)
    path = write_file(tmp_path / "a.mcap", messages[: lost.start] + messages[lost.stop :])
    keyframe = lost.stop + -lost.stop % interval
    shown = [lost.start - 1 if lost.start <= step < keyframe else step for step in range(22)]
    assert (episode_of(path, max_age=1)[TOP] == decoded(packets, format)[shown]).all()


def test_a_late_frame_beside_a_long_loss_does_not_hide_it(tmp_path):
    packets = packets_of((FRAMES * 6)[:120], "keyint=20:bframes=0:scenecut=0")
    times = (np.arange(120) - 0.1 * (np.arange(120) == 28)) / 30
    frames = [("/top", time, own) for time, own in zip(times, video(packets), strict=True)]
    messages = frames[:30] + frames[50:] + timed(COMMANDS, [numbers([0])] * 120)
    shown = [*range(30), *[29] * 30, *range(60, 120)]
    found = episode_of(write_file(tmp_path / "a.mcap", messages), max_age=2, fps=30)[TOP]
    assert (found == decoded(packets)[shown]).all()


@pytest.mark.parametrize(
    ("first", "lost", "pauses"), [(8, range(10, 30), [35]), (1, range(0), [5, 25])]
)
def test_an_odd_first_interval_hides_no_loss_and_makes_none_up(tmp_path, first, lost, pauses):
    packets = packets_of(FRAMES[:first], settings := "keyint=20:bframes=0:scenecut=0")
    packets += packets_of((FRAMES * 4)[:80], settings)
    times = np.arange(len(packets)) + np.searchsorted(pauses, np.arange(len(packets)))
    frames = [("/top", time / 30, own) for time, own in zip(times, video(packets), strict=True)]
    messages = frames[: lost.start] + frames[lost.stop :] + timed(COMMANDS, [numbers([0])] * 80)
    whole = np.setdiff1d(range(len(packets)), range(lost.start, first + 40) if lost else [])
    shown = whole[times[whole].searchsorted(np.arange(80), "right") - 1]
    found = episode_of(write_file(tmp_path / "a.mcap", messages), max_age=5, fps=30)[TOP]
    assert (found == decoded(packets)[shown]).all()


@pytest.mark.parametrize("count", [68, 72])
def test_a_lost_keyframe_shows_where_the_counter_wraps(tmp_path, count):
    packets = packets_of((FRAMES * 4)[:count], "keyint=17:bframes=0:scenecut=0")
    messages = timed("/top", video(packets)) + timed(COMMANDS, [numbers([0])] * count)
    path = write_file(tmp_path / "a.mcap", messages[:17] + messages[18:])
    shown = [*range(17), *[16] * 17, *range(34, count)]
    assert (episode_of(path, max_age=1)[TOP] == decoded(packets)[shown]).all()


@pytest.mark.parametrize(
    ("interval", "logged"),
    [
        (17, lambda step: step + 0.9 * (step == 55)),
        (20, lambda step: 45 + step / 1000 if 23 <= step <= 45 else step),
        (4, lambda step: step // 5 * 5 + step / 1000),
        (2, lambda step: step + 2 * max(0, step - 44)),
    ],
    ids=["one late", "a stall that is made up for", "bursts", "slower"],
)
def test_frames_that_are_only_logged_late_all_count(tmp_path, interval, logged):
    packets = packets_of((FRAMES * 3)[:64], f"keyint={interval}:bframes=0:scenecut=0")
    times = np.array([logged(step) for step in range(64)])
    frames = [("/top", time / 30, own) for time, own in zip(times, video(packets), strict=True)]
    path = write_file(tmp_path / "a.mcap", frames + timed(COMMANDS, [numbers([0])] * 120))
    found = episode_of(path, max_age=1, fps=30)[TOP]
    shown = times.searchsorted(np.arange(len(found)), "right") - 1
    assert len(found) > 60 and (found == decoded(packets)[shown]).all()


def test_video_that_is_stored_out_of_order_is_refused(tmp_path):
    first, second, third, *others = timed("/top", video(packets_of(FRAMES[:8])))
    commands = timed(COMMANDS, [numbers([0])] * 8)
    path = write_file(tmp_path / "a.mcap", [first, third, second, *others, *commands])
    with pytest.raises(DatasetError, match="'/top': .*found H.264 that is stored out of order"):
        episode_of(path, keys={TOP: "/top"})


def test_a_camera_that_only_stalls_loses_no_frame(tmp_path):
    packets = packets_of(FRAMES, "keyint=8:bframes=0:scenecut=0")
    frames = timed("/top", video(packets[:3])) + timed("/top", video(packets[3:]), start=6 / 30)
    path = write_file(tmp_path / "a.mcap", frames + timed(COMMANDS, [numbers([0])] * 25))
    shown = [0, 1, 2, 2, 2, *range(2, 22)]
    assert (episode_of(path, max_age=1, fps=30)[TOP] == decoded(packets)[shown]).all()


@pytest.mark.parametrize("format", ["h264", "h265"])
@pytest.mark.parametrize(
    ("b_frames", "spoil", "found"),
    [
        (2, lambda own: own, "with B-frames"),
        (0, lambda own: [own[0], own[1] + own[2]], "with 2 frames in one message"),
        (0, lambda own: [own[0], own[1][:11], own[1][11:]], "with no start code"),
        (0, lambda own: own[1:4], "without a keyframe"),
    ],
)
def test_frames_without_times_of_their_own_are_refused(
    tmp_path, format, b_frames, spoil, found, caplog
):
    packets = packets_of(FRAMES[:9], f"bframes={b_frames}:b-adapt=0:scenecut=0", format)
    path, found = write(tmp_path, video(spoil(packets), format), "/top"), f"H.{format[1:]} {found}"
    assert set(episode_of(path)) == {"action"}
    assert f"left out '/top' of 'a.mcap': {found}" in caplog.text
    with pytest.raises(DatasetError, match=f"a.mcap: '/top': .*found {found}"):
        episode_of(path, keys={TOP: "/top"})


def test_a_damaged_h264_frame_is_an_error(tmp_path):
    packets = packets_of(FRAMES[:8])
    packets[4] = packets[4][: len(packets[4]) // 2]
    episode = episode_of(write(tmp_path, video(packets)))
    with pytest.raises(DatasetError, match="step 6: .*found a video that does not"):
        episode.read(TOP, [6])
    assert (episode.read(TOP, [3]) == decoded(packets[:4])[3]).all()


def as_jpeg(image):
    return compressed(fakes.jpeg(image))


@pytest.mark.parametrize(
    ("sound", "odd", "found"),
    [
        (raw(RGB), raw(RGB[:6]), r"an image of uint8 \(6, 16, 3\)"),
        (raw(RGB), fakes.mcap.ros("sensor_msgs/msg/Image"), "an empty image"),
        (as_jpeg(RGB), as_jpeg(RGB[:6]), r"an image of uint8 \(6, 16, 3\)"),
        (as_jpeg(RGB), compressed(b""), "an empty image"),
        (as_jpeg(RGB), compressed(b"text"), "bytes that start with b'text'"),
        (compressed(png(RGB), "png"), compressed(png(RGB[:, :8]), "png"), r".*\(12, 8, 3\)"),
    ],
)
def test_an_empty_or_resized_image_fails_at_setup_if_a_step_takes_it(tmp_path, sound, odd, found):
    path = write(tmp_path, [sound, sound, sound, odd, sound])
    with pytest.raises(DatasetError, match=f"a.mcap: 'camera/top/.*', step 3: .*found {found}"):
        McapDataModule(path, val_fraction=0).setup("fit")
    assert episode_of(path, fps=15)[TOP].shape == (3, 12, 16, 3)


def test_a_video_that_changes_its_size_fails_at_setup(tmp_path):
    packets = packets_of(FRAMES[:3]) + packets_of([frame[:32] for frame in FRAMES[:2]])
    with pytest.raises(DatasetError, match=r"step 3: .*found an image of shape \(32, 128, 3\)"):
        McapDataModule(write(tmp_path, video(packets)), val_fraction=0).setup("fit")


def test_a_camera_begins_with_its_first_image_that_is_not_empty(tmp_path):
    episode = episode_of(write(tmp_path, [compressed(b"", ""), compressed(png(FLAT), "png")]))
    assert episode["action"].tolist() == [[1]] and (episode[TOP] == FLAT[..., ::-1]).all()


def test_a_raw_camera_that_turns_by_a_quarter_is_refused_at_set_up(tmp_path):
    frames = [raw(np.zeros((*size, 3), np.uint8)) for size in ((4, 6), (4, 6), (6, 4))]
    path = write_file(tmp_path / "a.mcap", timed("/top/image_raw", frames))
    with pytest.raises(DatasetError, match="step 2: .*found an image of"):
        McapDataModule(path).setup("fit")

"""MCAP in zstd chunks, with joints at 200 Hz: one shuffled frame and 16 actions, in batches of 32."""

from collections.abc import Iterator
from fractions import Fraction
from functools import cache, partial
from pathlib import Path
from threading import local

import av
import cv2
import floors
import numpy as np
from harness import Workload, footage, frames_of, once
from rosbags import rosbag2
from rosbags.typesys import Stores, get_typestore

from robofeed.collate import WindowCollator
from robofeed.datamodules import McapDataModule

EPISODES, STEPS, BATCH, KEYFRAME_EVERY = 4, 120, 32, 30
IMAGE, JOINTS = "sensor_msgs/msg/CompressedImage", "sensor_msgs/msg/JointState"


@cache
def clip(codec: str, size: tuple[int, int], seed: int) -> list[np.ndarray]:
    if codec == "jpeg":
        quality = [cv2.IMWRITE_JPEG_QUALITY, 80]
        return [cv2.imencode(".jpg", frame, quality)[1] for frame in footage(STEPS, seed, size)]
    encoder, packets = av.CodecContext.create("libx264", "w"), []
    encoder.height, encoder.width = size
    encoder.thread_count = 1  # The floor encodes it again, and must get the same bytes.
    encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, 30)
    settings = f"keyint={KEYFRAME_EVERY}:scenecut=0:bframes=0"
    encoder.options = {"preset": "veryfast", "x264-params": settings}
    for number, pixels in enumerate(footage(STEPS, seed, size)):
        (frame := av.VideoFrame.from_ndarray(pixels, "rgb24")).pts = number
        packets += encoder.encode(frame)
    return [np.frombuffer(bytes(packet), np.uint8) for packet in packets + encoder.encode(None)]


def write(folder: Path, codec: str, size: tuple[int, int]) -> None:
    store, random = get_typestore(Stores.ROS2_JAZZY), np.random.default_rng(0)
    stamp = store.types["builtin_interfaces/msg/Time"](0, 0)
    header, names = store.types["std_msgs/msg/Header"](stamp, ""), list("abcdefg")
    for seed in range(EPISODES):
        images = [store.types[IMAGE](header, codec, each) for each in clip(codec, size, seed)]
        messages = [(step / 30, "/top", image) for step, image in enumerate(images)]
        for topic in ("/joint_states", "/joint_commands"):
            for tick in range(STEPS * 200 // 30):
                joints = store.types[JOINTS](header, names, *random.normal(size=(3, 7)))
                messages.append((tick / 200, topic, joints))
        bag = rosbag2.Writer(
            folder / str(seed), version=9, storage_plugin=rosbag2.StoragePlugin.MCAP
        )
        bag.set_compression(rosbag2.CompressionMode.STORAGE, rosbag2.CompressionFormat.ZSTD)
        with bag:
            kinds = {topic: message.__msgtype__ for _, topic, message in messages}
            topics = {t: bag.add_connection(t, kind, typestore=store) for t, kind in kinds.items()}
            for seconds, topic, message in sorted(messages, key=lambda each: each[0]):
                content = store.serialize_cdr(message, kinds[topic])
                bag.write(topics[topic], round(seconds * 1e9), content)


def floor(codec: str, size: tuple[int, int]) -> floors.Floor:
    """From memory. H.264 is decoded from the keyframe before, and only the last frame made RGB."""
    steps, own = [each for seed in range(EPISODES) for each in clip(codec, size, seed)], local()
    if codec == "jpeg":
        return floors.decoding([[each] for each in steps], cv2.IMREAD_COLOR_RGB)

    def read(indices: np.ndarray) -> Iterator[np.ndarray]:
        if not hasattr(own, "codec"):
            own.codec = av.CodecContext.create("h264", "r")
            own.codec.thread_count, own.converter = 1, av.video.reformatter.VideoReformatter()
        for index in indices.tolist():
            own.codec.flush_buffers()
            for packet in steps[index - index % KEYFRAME_EVERY : index + 1]:
                (frame,) = own.codec.decode(av.Packet(packet))
            yield own.converter.reformat(frame, format="rgb24", threads=1).to_ndarray()

    return floors.Floor(len(steps), read)


def workloads(folder: Path) -> Iterator[Workload]:
    options = {"collate": WindowCollator(action_steps=16), "image_dtype": "uint8"}
    for codec, size in (("jpeg", (480, 640)), ("jpeg", (256, 256)), ("h264", (480, 640))):
        name = f"{codec} {size[1]}x{size[0]}"
        yield Workload(
            f"MCAP {name}, uint8",
            BATCH,
            partial(McapDataModule, once(write, folder / name, codec, size), **options),
            partial(floor, codec, size),
            lambda batch: frames_of(batch["observation.images.top"]),
            targets={"floor": 0.8},
            variants={"chunks in place": {"unpack_images": False}},
        )

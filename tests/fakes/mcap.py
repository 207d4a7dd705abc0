"""Bags written by `rosbags`, and bare files written by `mcap`, from (topic, seconds, message)."""

import shutil
from fractions import Fraction
from functools import cache

import av
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from mcap.writer import Writer
from mcap_protobuf.schema import build_file_descriptor_set
from rosbags import rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from .steps import episodes

ROS2 = get_typestore(Stores.ROS2_JAZZY)
START = 1_700_000_000 * 10**9
JOINTS = ["shoulder", "elbow", "wrist"]
STATES, COMMANDS, CAMERA = "/joint_states", "/arm_controller/commands", "/camera/{}/image_raw"


def ros(name, store=ROS2, /, **given):
    """A message whose other fields are empty."""

    def empty(node, detail):
        if node.name == "NAME":
            return ros(detail, store)
        if node.name == "BASE":
            return "" if detail[0] == "string" else 0
        (inner, kind), size = detail
        is_numbers = inner.name == "BASE" and kind[0] != "string"
        return np.zeros(size, kind[0]) if is_numbers else []

    fields = {field: empty(*kind) for field, kind in store.fielddefs[name][1]}
    return store.types[name](**fields | given)


def own_type(definition):
    """Gives a function that makes encoded messages of a lab's own type."""
    name, store = "lab/msg/Own", get_typestore(Stores.EMPTY)
    store.register(get_types_from_msg(definition, name))
    schema = name, "ros2msg", definition.encode(), "cdr"
    return lambda **fields: (*schema, bytes(store.serialize_cdr(ros(name, store, **fields), name)))


def joints(position, names=JOINTS, **others):
    position = np.array(position, np.float64)
    return ros("sensor_msgs/msg/JointState", name=list(names), position=position, **others)


def numbers(values):
    return ros("std_msgs/msg/Float64MultiArray", data=np.array(values, np.float64))


def raw(pixels, encoding="rgb8", padding=0, **others):
    rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1).view(np.uint8)
    rows = np.pad(rows, ((0, 0), (0, padding)), constant_values=77)
    size = {"height": len(pixels), "width": pixels.shape[1], "step": rows.shape[1]}
    return ros("sensor_msgs/msg/Image", encoding=encoding, data=rows.ravel(), **size | others)


def compressed(content, format="jpeg"):
    data = np.frombuffer(bytes(content), np.uint8)
    return ros("sensor_msgs/msg/CompressedImage", format=format, data=data)


def packets_of(frames, settings="keyint=4:bframes=0:scenecut=0", format="h264", **options):
    """One for each frame."""
    encoder = format.replace("h", "x")
    settings += ":log-level=none:pools=none:frame-threads=1" * (format == "h265")
    codec = av.CodecContext.create(f"lib{encoder}", "w")
    codec.height, codec.width = frames[0].shape[:2]
    codec.pix_fmt, codec.time_base = "yuv420p", Fraction(1, 30)
    codec.options = {"crf": "10", f"{encoder}-params": settings, **options}
    pictures = [av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames]
    for number, picture in enumerate(pictures):
        picture.pts = number
    return [bytes(packet) for picture in [*pictures, None] for packet in codec.encode(picture)]


@cache
def _protobuf_types():
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="lab.proto", package="lab", syntax="proto3")
    messages = {
        "Arm": {"position": kinds.TYPE_DOUBLE, "name": kinds.TYPE_STRING},
        "Joint": {"name": kinds.TYPE_STRING, "position": kinds.TYPE_DOUBLE},
        "Joints": {"joints": kinds.TYPE_MESSAGE},
        "Video": {"data": kinds.TYPE_BYTES, "format": kinds.TYPE_STRING},
    }
    for name, fields in messages.items():
        label = kinds.LABEL_REPEATED if name in ("Arm", "Joints") else kinds.LABEL_OPTIONAL
        message = file.message_type.add(name=name)
        for number, (field, kind) in enumerate(fields.items(), 1):
            inner = ".lab.Joint" if kind == kinds.TYPE_MESSAGE else None
            message.field.add(name=field, number=number, type=kind, label=label, type_name=inner)
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return message_factory.GetMessageClassesForFiles(["lab.proto"], pool)


def protobuf(kind, **fields):
    return _protobuf_types()[f"lab.{kind}"](**fields)


def timed(topic, messages, fps=30, start=0):
    return [(topic, start + number / fps, message) for number, message in enumerate(messages)]


def messages_of(episode, image=raw):
    found = timed(STATES, map(joints, episode.states)) + timed(
        COMMANDS, map(numbers, episode.actions)
    )
    for camera, frames in enumerate(episode.frames):
        found += timed(CAMERA.format(camera), map(image, frames))
    return sorted(found, key=lambda message: message[1])


def write_bag(path, messages, compression="STORAGE", storage="MCAP"):
    shutil.rmtree(path, ignore_errors=True)
    writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
    writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    writer.set_custom_data("operator", "left-handed")
    with writer:
        connections = {}
        for topic, seconds, message in messages:
            kind = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, kind, typestore=ROS2)
            content = ROS2.serialize_cdr(message, kind)
            writer.write(connections[topic], START + round(seconds * 1e9), content)
    return path


def encoded(message):
    """Its type's name, its schema's language and text, its encoding, and its bytes."""
    if isinstance(message, tuple):
        return message
    if hasattr(message, "DESCRIPTOR"):
        text = build_file_descriptor_set(type(message)).SerializeToString()
        return (
            message.DESCRIPTOR.full_name,
            "protobuf",
            text,
            "protobuf",
            message.SerializeToString(),
        )
    kind = message.__msgtype__
    return kind, "ros2msg", _definition(kind), "cdr", bytes(ROS2.serialize_cdr(message, kind))


@cache
def _definition(kind):
    return ROS2.generate_msgdef(kind, ros_version=2)[0].encode()


def write_file(path, messages, metadata=None, records=(), **options):
    """In the order given. A message may be what `encoded` gives."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer, channels = Writer(file, **options), {}
        writer.start()
        for topic, seconds, message in messages:
            *schema, encoding, content = encoded(message)
            if (key := (topic, *schema)) not in channels:
                channels[key] = writer.register_channel(
                    topic, encoding, writer.register_schema(*schema)
                )
            writer.add_message(channels[key], START + round(seconds * 1e9), content, START)
        if metadata:
            writer.add_metadata("session", metadata)
        for record in records:
            writer.add_metadata(*record)
        writer.finish()
    return path


def write_mcap(root, data=None, **options):
    """The first episode is a bag, and the others are bare files."""
    for number, episode in enumerate(data or episodes()):
        if number:
            write_file(root / f"episode_{number}.mcap", messages_of(episode, **options))
        else:
            write_bag(root / "episode_0", messages_of(episode, **options))
    return root


def write_examples(folder):
    write_mcap(folder / "bags")


def counting(topic, times):
    return [(topic, time, numbers([number])) for number, time in enumerate(times)]


def commands(count):
    return counting(COMMANDS, np.arange(count) / 30)

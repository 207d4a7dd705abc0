"""The options that bring a dataset to a model's shapes, with the collator's defaults, checked."""

from collections.abc import Collection, Mapping, Sequence

from ..episodes import DatasetError, Feature, camera_feature
from ..episodes.errors import check_choice, listing, mismatch
from ..storage import EpisodeStore
from ..storage.sizing import Sizing
from ..transforms.arrangement import Arrangement, cameras_for
from .options import Options


def slots_of(options: Options) -> dict[str, str | None]:
    slots = (options.camera_slots or {}).items()
    return {camera_feature(s): None if c is None else camera_feature(c) for s, c in slots}


def cameras_to_read(options: Options) -> Sequence[str | int] | None:
    in_slots = list(dict.fromkeys(filter(None, slots_of(options).values())))
    return in_slots or options.cameras


def sizing_of(options: Options, data: EpisodeStore) -> Sizing:
    defaults = options.collate.defaults()
    sizes = options.image_size or defaults.get("image_size")
    if sizes and isinstance(sizes, Mapping):
        images = [name for name, feature in data.features.items() if feature.is_image]
        named = {n if n in images else camera_feature(n): size for n, size in sizes.items()}
        sizes = {
            c: size for name, size in named.items() for c in cameras_for([name], slots_of(options))
        }
        for name in sizes:
            check_choice("image_size", name, images)
        sizes = (
            dict.fromkeys(images, defaults["image_size"]) if "image_size" in defaults else {}
        ) | sizes
    return Sizing.from_plain(sizes, options.resize or defaults.get("resize", "stretch"))


def arrangement_of(
    options: Options, features: Mapping[str, Feature], read: Collection[str], where: object
) -> Arrangement:
    defaults, slots, widths = options.collate.defaults().get("pad_to", {}), slots_of(options), {}
    for name, width in (defaults | dict(options.pad_to or {})).items():
        check_choice("pad_to", name, [own for own in read if own in features])
        feature = features[name]
        if not (feature.is_numeric and feature.shape and feature.shape[-1] <= width):
            fix = "Widen it, or select columns with `keys`."
            raise mismatch(where, f"pad_to[{name!r}]", f"up to {width} columns", feature, fix)
        widths[str(name)] = int(feature.shape[-1]), int(width)
    if unread := [camera for camera in slots.values() if camera and camera not in read]:
        expected, fix = f"{options.collate} to read {listing(unread)}", "Drop the option."
        raise mismatch(where, "camera_slots", expected, "that it does not", fix)
    if slots and options.collate.has_own_slots:
        raise DatasetError(
            f"Expected `camera_slots` or the `cameras` of {options.collate}, found both. Drop the first."
        )
    sizes = options.image_size if isinstance(options.image_size, Mapping) else {}
    named = {camera_feature(name): size for name, size in sizes.items()}
    return Arrangement(widths, slots, {s: named[s] for s in slots if s in named and not slots[s]})

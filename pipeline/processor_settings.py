"""What a `Processor` and a `Runner` are built from, as plain data, apart from the statistics."""

from typing import Any

from ..collate import Collator
from ..episodes import ACTION
from ..transforms.storing import collator_record, to_stored
from .opened_data import OpenedData
from .options import Options


def processor_settings(opened: OpenedData, options: Options) -> dict[str, Any]:
    data, arrangement = opened.shifted, opened.arrangement
    has_action = ACTION in opened.features
    return _columns(opened) | {
        "features": {
            str(n): {"shape": list(map(int, f.shape)), "dtype": f.dtype, "is_image": f.is_image}
            for n, f in data.features.items()
        },
        "shapes": {ACTION: list(map(int, opened.features[ACTION].shape))} if has_action else {},
        "windows": _windows(opened, options.collate),
        "layout": _layout(opened, options.collate),
        "shift": {str(name): steps for name, steps in (options.shift or {}).items() if steps},
        "default_task": options.default_task and str(options.default_task),
        "collator_transforms": getattr(options.collate, "transform", None) is not None,
        "cameras": list(map(str, data.cameras)),
        "image_size": opened.sizing.plain,
        "resize": str(opened.sizing.how),
        "image_dtype": str(opened.image_dtype),
        "pad_to": {name: list(widths) for name, widths in arrangement.widths.items()},
        "camera_slots": dict(arrangement.slots),
        "slot_masks": list(options.collate.slot_masks),
        "slot_sizes": {slot: list(size) for slot, size in arrangement.empty_sizes.items()},
        "transforms": [*opened.records, *map(to_stored, opened.eval_transforms)],
        "encoder": opened.encoder_record,
    }


def _columns(opened: OpenedData) -> dict[str, Any]:
    data = opened.recorded
    chosen = sorted(data.chosen.intersection(data.parts))
    selected = [name for name in chosen if any(part.columns for part in data.parts[name])]
    return {
        "keys": {str(name): list(map(str, data.parts[name])) for name in chosen},
        "columns": {str(name): list(map(list, data.columns(name))) for name in selected},
        "names": {str(name): list(f.names) for name, f in data.features.items() if f.names},
    }


def _windows(opened: OpenedData, collator: Collator) -> dict[str, Any]:
    """By feature: how many steps a sample holds, and which of them is the anchor."""
    windows: dict[str, Any] = {}
    for window in collator.windows(opened.data).values():
        offsets = [] if window.origin else list(map(int, window.offsets))
        anchor = offsets.index(0) if 0 in offsets else None
        # At a rate above the data's, several rows of a history are the current step.
        anchor = len(offsets) - 1 if offsets[-1:] == [0] else anchor
        for name in map(str, (*window.features, *opened.embedded_from(window.features))):
            if windows.get(name, {}).get("anchor") is None:
                windows[name] = {"steps": len(window.offsets), "anchor": anchor, "offsets": offsets}
    return windows


def _layout(opened: OpenedData, collator: Collator) -> dict[str, Any]:
    """The collator, its windows by key, and the facts about the data that a layout may ask for."""
    data, windows = opened.data, collator.at_own_rate().windows(opened.data)
    names = (name for w in windows.values() for name in w.features if name not in opened.features)
    derived = {name: opened.plan.feature(name) for name in names}
    return {
        "collator": collator_record(collator),
        "windows": {
            str(key): {
                "feature": str(w.feature)
                if isinstance(w.feature, str)
                else list(map(str, w.feature)),
                "offsets": list(map(int, w.offsets)),
                "has_origin": w.origin is not None,
                "lerobot_kind": data.readers[0].lerobot_kind(key),
            }
            | ({} if w.fill is None else {"is_filled": True})
            for key, w in windows.items()
        },
        "features": {
            str(name): [list(map(int, f.shape)), f.dtype, f.is_image, f.per_step]
            for name, f in (opened.features | derived).items()
        },
        "fps": data.traits.fps and float(data.traits.fps),
    }

"""Which features an export writes, and under which names."""

import logging
import re
from collections.abc import Sequence

from ...episodes import ACTION, STATE, TASK, DatasetError, Feature
from ...episodes.errors import listing, mismatch
from ...episodes.features import CAMERA_PREFIX
from ...episodes.outages import outages_raised
from ...formats.lerobot.writer import COUNTERS, can_hold
from ...storage import EpisodeStore
from ..opened_data import OpenedData
from .source import as_written

log = logging.getLogger(__name__)

# No name may lead into another folder.
_NOT_IN_A_NAME = re.compile(r"[/\\\0]")


def written_name(name: str) -> str:
    return _NOT_IN_A_NAME.sub(".", name)


def chosen_features(
    datasets: Sequence[OpenedData], asked: Sequence[str] | None
) -> dict[str, Feature]:
    """By the names that they are served under. Only what nobody has asked for may be left out."""
    stores = [opened.data for opened in datasets]
    wanted = [STATE, ACTION] if asked is None else list(asked)
    for name in asked or ():
        stores[0].feature(name, "`features`")
    wanted += [name for data in stores for name in data.cameras]
    wanted += [name for data in stores for name in sorted(data.chosen) if asked is None]
    served = dict.fromkeys(name for data in stores for name in data.features)
    chosen, left_out = {}, []
    for name in (name for name in served if name != TASK and (asked is None or name in wanted)):
        if name not in wanted and any(_is_replaced(data, name) for data in stores):
            continue
        with outages_raised():
            try:
                chosen[name] = _shared(datasets, name, name in wanted)
            except DatasetError as error:
                if name in wanted:
                    raise
                left_out.append(str(error))
    if left_out:
        log.warning("The export leaves out %d features:\n%s", len(left_out), "\n".join(left_out))
    if len(set(map(written_name, chosen))) < len(chosen):
        fix = "Give them other names in `keys`."
        raise mismatch(
            "export", "features", "names that differ in more than /", listing(chosen), fix
        )
    return chosen


def _is_replaced(data: EpisodeStore, name: str) -> bool:
    """LeRobot's own counters are written anew, and of some arrays `keys` has chosen columns."""
    keys = data.keys.get(name, [])
    is_counter = name in COUNTERS and any(data.readers[0].lerobot_kind(key) for key in keys)
    chosen = (part for own in data.chosen for part in data.parts.get(own, ()))
    return is_counter or any(part.columns and part.key in keys for part in chosen)


def _shared(datasets: Sequence[OpenedData], name: str, is_wanted: bool) -> Feature:
    first, *others = (_own(opened, name, is_wanted) for opened in datasets)
    for opened, other in zip(datasets[1:], others, strict=True):
        if other != first or (first.names and other.names and first.names != other.names):
            then, now = (
                f"{own} {listing(own.names) if own.names else ''}" for own in (first, other)
            )
            expected = f"{then.strip()}, as in {datasets[0].data.where}"
            fix = "Make them alike with `keys` and `image_size`, or export each dataset on its own."
            raise mismatch(opened.data.where, repr(name), expected, now.strip(), fix)
    return first


def _own(opened: OpenedData, name: str, is_wanted: bool) -> Feature:
    data = opened.data
    feature = data.feature(name, "An export")
    if name in COUNTERS or (name.startswith("annotation.") and "int" in feature.dtype):
        found = (
            "a counter's" if name in COUNTERS else "GR00T's for numbers in the old table of tasks"
        )
        fix = "To keep it, give it another in `keys`."
        raise mismatch(data.where, repr(name), "a free name", found, fix)
    if not can_hold(feature):
        expected, fix = "numbers, one text or one picture a step", "Leave it out of `features`."
        raise mismatch(data.where, repr(name), expected, feature, fix)
    if feature.is_image and not (is_wanted or name.startswith(CAMERA_PREFIX)):
        fix = "To keep it, name it in `features`."
        raise mismatch(data.where, repr(name), "a camera", "another picture", fix)
    data.check(name)
    return as_written(opened, name)

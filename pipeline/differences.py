"""What a checkpoint records about its data and its batches, and how others differ from that."""

import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..episodes import ACTION, LATENT, STATE
from ..episodes.errors import DatasetError, listing
from ..storage import EpisodeStore
from ..storage.packing import hashed
from ..transforms.storing import lists_differ, spelled
from .choosing.choice_records import of_choices
from .packed_records import MOST_PLAIN_EPISODES, PACKED, comparable, episodes_in, packed_episodes


def content_record(data: EpisodeStore, used: list[str]) -> dict[str, Any]:
    """Facts of content alone, so that a copy on another machine is the same data."""
    names = [name for name in (STATE, ACTION) if name in data.features and name in used]
    facts = [data.fingerprint, hashed(data.lengths), list(map(data.facts, names))]
    if len(data.ids) > MOST_PLAIN_EPISODES:

        def pack() -> dict[str, Any]:
            return packed_episodes(data.ids, data.lengths, _checksums(data, names))

        record: dict[str, Any] = {PACKED: data.cache.json(["packed episodes", facts], pack)}
    else:
        sums = data.cache.json(["checksums", facts], lambda: _checksums(data, names).tolist())
        pairs = zip(data.ids, data.lengths.tolist(), sums, strict=True)
        record = {"episodes": {i: [n, c] for i, n, c in pairs}}
    features = data.features | data.recorded.features
    return record | {"features": [f"{n}: {features[n]}" for n in used if n in features]}


def of_data(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return _of_plain_data(*comparable(then, now))


def edited(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The ids that both records have, with other content."""
    old, new = episodes_in(then), episodes_in(now)
    return [i for i in new if i in old and list(old[i]) != list(new[i])]


def _of_plain_data(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    old, new = then["episodes"], now["episodes"]
    kinds = {
        "episodes added": [i for i in new if i not in old],
        "episodes removed": [i for i in old if i not in new],
        "episodes edited": edited(then, now),
    }
    if not any(kinds.values()):
        was = {i: name for name, ids in then["split"].items() for i in ids}
        kinds["episodes moved to another split"] = [
            i for name, ids in now["split"].items() for i in ids if was[i] != name
        ]
    found = [f"{kind}: {listing(ids)}" for kind, ids in kinds.items() if ids]
    if list(then["features"]) != now["features"]:
        found.append(
            f"features were {listing(then['features'])} and are {listing(now['features'])}"
        )
    return of_choices(then.get("choices", {}), now.get("choices", {}), bool(found)) + found


def of_known_data(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The same without the episodes that came since, for which a refresh keeps the old split."""
    then, now = comparable(then, now)
    was, is_now = then.get("choices", {}), now.get("choices", {})
    known = {*then["episodes"], *(i for own in was.get("labels", {}).values() for i in own)}
    labels = {
        n: {i: own[i] for i in known & own.keys()} for n, own in is_now.get("labels", {}).items()
    }
    episodes = {i: own for i, own in now["episodes"].items() if i in then["episodes"]}
    found = _of_plain_data(
        dict(then, choices={}), dict(now, episodes=episodes, split=then["split"], choices={})
    )
    return (
        of_choices(dict(was, drawn_by={}), dict(is_now, labels=labels, drawn_by={}), True) + found
    )


def warn_of_leak(then: Mapping[str, Any], now: Mapping[str, Any], stage: str) -> None:
    then, now = comparable(then, now)
    trained = {i for i in then["split"]["train"] if then["episodes"][i] == now["episodes"].get(i)}
    if leaked := [episode for episode in now["split"][stage] if episode in trained]:
        message = f"The checkpoint was trained on these {stage} episodes: {listing(leaked)}."
        warnings.warn(message, stacklevel=2)


def check_inputs(
    then: Mapping[str, Any],
    now: Mapping[str, Any],
    stacks_cameras: bool,
    may_differ: bool,
    trains: bool,
) -> None:
    grave, mild = _of_inputs(then, now, stacks_cameras, trains)
    if grave and not may_differ:
        raise DatasetError(
            f"Expected the batches that the checkpoint was trained on, found that "
            f"{'; '.join(grave)}. Use training's options, or set allow_data_change=True."
        )
    if found := "; ".join(grave + mild):
        warnings.warn(f"The checkpoint was trained on other batches: {found}.", stacklevel=3)


def _of_inputs(
    then: Mapping[str, Any], now: Mapping[str, Any], stacks_cameras: bool, trains: bool
) -> tuple[list[str], list[str]]:
    """How two processors' settings differ: what spoils a trained model's input, and what may."""
    grave, mild = [], []
    was, is_now = _scalings(then), _scalings(now)
    shared = {LATENT, *then["features"]} & {LATENT, *now["features"]}
    for name in filter(shared.__contains__, was | is_now):
        if was.get(name) != is_now.get(name):
            found = f"{name!r} was normalized by {was.get(name)} and is by {is_now.get(name)}"
            # ACT's floors come with its collator, and matter only to columns that hardly move.
            is_slight = (
                len({own.get(name, "").removesuffix(" with act's floors") for own in (was, is_now)})
                == 1
            )
            (mild if is_slight and not trains else grave).append(found)
    # A mixture has the last word on the order. The first release did not record that.
    placed = [{**each, **each["padding"]} if "padding" in then else each for each in (then, now)]
    was, is_now = (each.get("dataset_index") for each in placed)
    if was != is_now and None not in (was, is_now):
        mild.append(f"dataset_index was {was} and is {is_now}")
    was, is_now = (list(each["cameras"]) for each in placed)
    if was != is_now:
        is_swapped = stacks_cameras and sorted(was) == sorted(is_now)
        (grave if is_swapped else mild).append(f"the cameras were {was} and are {is_now}")
    for option in ("image_size", "image_dtype", "resize") if now["cameras"] else ():
        if (was := then.get(option, "stretch")) != now[option]:
            mild.append(f"{option} was {was} and is {now[option]}")
    if (was := then.get("default_task")) != now["default_task"]:
        mild.append(f"default_task was {was!r} and is {now['default_task']!r}")
    for option in ("pad_to", "camera_slots"):
        if (was := then.get(option, {})) != now[option] or list(was) != list(now[option]):
            mild.append(f"{option} was {was} and is {now[option]}")
    if (was := then.get("keys", now["keys"])) != now["keys"]:
        mild.append(f"keys were {was} and are {now['keys']}")
    if (was := then.get("shift", {})) != now["shift"]:
        mild.append(f"shift was {was} and is {now['shift']}")
    for name, window in then.get("windows", {}).items():
        was, is_now = window.get("offsets"), now["windows"].get(name, window).get("offsets")
        if was and is_now and was != is_now:
            mild.append(f"{name!r} had the steps {listing(was)} and has {listing(is_now)}")
    was, is_now = ([*each["transforms"], *filter(None, [each["encoder"]])] for each in (then, now))
    if lists_differ(was, is_now):
        names = [list(map(spelled, records)) for records in (was, is_now)]
        mild.append(f"the transforms and encoder were {names[0]} and are now {names[1]}")
    return grave, mild


def steps_when_saved(state: Mapping[str, Any], name: str, now: list[Any]) -> list[Any]:
    """The records of what a feature's statistics were fitted after."""
    if "steps" in state:
        return state["steps"].get(name, now)
    # The first release kept only the whole list, and of a user's transform only its description.
    if name not in (STATE, ACTION):
        return now
    described = {record["unstorable"] for record in now if "unstorable" in record}
    return [
        record
        for record in state["processor"]["transforms"]
        if record.get("unstorable") in described
        or (name == ACTION and record.get("class") == "RelativeActions")
    ]


def _scalings(settings: Mapping[str, Any]) -> dict[str, str]:
    normalizer = settings["normalizer"]
    floors = f" with {normalizer['floors']}'s floors" * (normalizer["floors"] != "robofeed")
    return {name: f"{mode}{floors}" for name, mode in normalizer["modes"].items()}


def _checksums(data: EpisodeStore, names: list[str]) -> np.ndarray:
    sums = np.zeros(len(data.ids), np.int64)
    for name in names:
        for owners, _, values in data.blocks(name):
            starts = np.r_[0, np.flatnonzero(owners[1:] != owners[:-1]) + 1]
            bounds = (np.append(starts, len(values)) * values[0].nbytes).tolist()
            content, episodes = values.reshape(-1).view(np.uint8).data, owners[starts]
            pieces = map(content.__getitem__, map(slice, bounds, bounds[1:]))
            sums[episodes] = list(map(zlib.crc32, pieces, sums[episodes].tolist()))
    return sums

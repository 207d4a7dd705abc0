"""Whether datasets can be mixed as they are given."""

import warnings
from collections.abc import Mapping

from ..episodes import ACTION, STATE
from ..episodes.errors import DatasetError, check_choice, listing
from .feed import Feed
from .options import MixOptions


def check_latent_slots(cameras: Mapping[str, list[str]]) -> None:
    slots = {(camera, slot) for own in cameras.values() for slot, camera in enumerate(own)}
    if len(slots) > len(dict(slots)):
        raise DatasetError(
            f"cameras: expected embedded ones in one order, found {cameras}. Set the mixture's `cameras`."
        )


def warn_of_column_orders(feeds: Mapping[str, Feed]) -> None:
    """A mixture takes columns by their places, and the same names in two orders are rarely meant."""
    first: dict[object, tuple[str, tuple[str, ...]]] = {}
    for dataset, feed in feeds.items():
        for name in sorted(feed.features.keys() & {STATE, ACTION}):
            own = feed.features[name].names or ()
            other, usual = first.setdefault((name, frozenset(own)), (dataset, own))
            if own != usual:
                found = f"{name!r} has the columns {usual} in {other!r}, but {own} in {dataset!r}"
                fix = f"To line them up, list them in `keys`, as in 'KEY[{', '.join(usual)}]'."
                warnings.warn(f"{found}. {fix}", stacklevel=2)


def check_feeds(feeds: Mapping[str, Feed], options: MixOptions) -> None:
    if not feeds or not all(isinstance(feed, Feed) for feed in feeds.values()):
        raise DatasetError(f"feeds: expected a dict of feeds of one dataset each, found {feeds!r}.")
    check_choice("stats_from", source := options.stats_from, ["each", "pooled", *feeds])
    for name, own in ((name, feed.options) for name, feed in feeds.items()):
        has_other_device = own.device not in (None, "auto", options.target)
        if own.images_on_device or has_other_device or (own.target and not options.target):
            raise DatasetError(
                f"{name}: a mixture cannot use `images_on_device` or `device` of one dataset. "
                "Set the mixture's own `device`."
            )
        if own.shuffle_window not in (None, options.shuffle_window):
            raise DatasetError(
                f"{name}: a mixture cannot use the `shuffle_window` of one dataset. "
                "Set the mixture's own."
            )
        if source not in ("each", name) and (own.stats_dir or own.stats_file):
            raise DatasetError(
                f"{name}: expected stats_from={source!r} or its own statistics, found both."
            )
    if (weights := options.weights) is not None and not (
        isinstance(weights, Mapping)
        and weights.keys() == feeds.keys()
        and all(0 <= weight < float("inf") for weight in weights.values())
        and any(weights.values())
    ):
        raise DatasetError(
            f"weights: expected a share from 0 for each of {listing(feeds)}, found {weights}."
        )

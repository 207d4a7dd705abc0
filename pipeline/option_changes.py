"""Which options of a feed have changed, and what that makes stale."""

from typing import Any

from ..formats.source import Source
from .choosing.choice_records import SPLIT_OPTIONS
from .choosing.choices import CONDITIONS, DRAWING, Lent
from .options import Loading, Options, snapshot

# What `with_options` can keep: the first of these need nothing anew, the second no file.
FOR_BATCHES = {*Loading.names(), "augment", "images_on_device"} - {"allow_data_change"}
FOR_SPLIT_AND_STATS = {*SPLIT_OPTIONS, *DRAWING, "allow_data_change"}
FOR_SPLIT_AND_STATS |= {"normalize", "stats_dir", "stats_file"}
FOR_DRAWING = {*FOR_BATCHES, *DRAWING}
FOR_EPISODES = {"source", "include", "exclude", "max_episodes", "where", "labels", *SPLIT_OPTIONS}
FOR_EPISODES -= {"test_fraction"}
# Objects and files, whose contents no snapshot shows in full.
WITH_CONTENTS = {"encoder", "transforms", "collate", "stats_file", "stats_dir", "labels", "include"}
WITH_CONTENTS |= {*CONDITIONS}


def choices_changed(then: Lent | None, now: Lent | None) -> set[str]:
    """Those of a mixture's that differ. Among other datasets, they all choose anew."""
    first, second = (lent.choices.given if lent else {} for lent in (then, now))
    has_moved = (
        then and now and (then.dataset, then.all_datasets) != (now.dataset, now.all_datasets)
    )
    return {
        n for n in first | second if has_moved or snapshot(first.get(n)) != snapshot(second.get(n))
    }


def settings_of(source: Source, options: Options) -> dict[str, Any]:
    own = [source.reader_class, source.root, dict(source.options)]
    # An id does not outlast a pickle. So a feed that may be on another machine now opens anew.
    settings = vars(options) | {"source": own, "place in memory": id(options.collate)}
    return {name: snapshot(value) for name, value in settings.items()}

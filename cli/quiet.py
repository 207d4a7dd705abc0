"""Which messages a command shows."""

import logging
import warnings

# Lightning's advice that is wrong for robofeed's loaders, or that a user cannot act on.
_IGNORED = (
    ".*does not have many workers",
    ".*Couldn't infer the batch indices",
    ".*`tensorboardX` has been removed",
    ".*is smaller than the logging interval",
    ".*LeafSpec",
    "No seed found",
    "Total length of `BatchLoader` across ranks is zero",
    "(?s).*(was deprecated in v4|JSONARGPARSE_DEPRECATION_WARNINGS)",
)


def show_our_log() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("robofeed").setLevel(logging.INFO)


def quiet_lightning() -> None:
    for message in _IGNORED:
        warnings.filterwarnings("ignore", message)
    for package in ("lightning", "pytorch_lightning"):
        for handler in logging.getLogger(package).handlers:
            handler.addFilter(lambda record: "Tip:" not in record.getMessage())

"""See and label a dataset in the browser."""

import logging
import time
from contextlib import suppress

from ..episodes.errors import import_extra
from ..viewer.viewer import Viewer
from .printing import printable
from .tools import CHUNKS, parse, tool_parser


def run(command: str, arguments: list[str]) -> None:
    parser = tool_parser(command, __doc__, prints_facts=False)
    parser.add_argument(
        "--port", type=int, metavar="N", help="default: 8642, or any free one if that is taken"
    )
    parser.add_argument(
        "--labels",
        metavar="FILE",
        help="the CSV to keep labels in; default: the config's, or a new one",
    )
    options, module = parse(parser, arguments, collate=CHUNKS)
    for package in ("starlette", "uvicorn", "plotly", "duckdb", "pandas"):
        import_extra(package, "viewer")
    from ..viewer.server import listening, serving

    with listening(options.port) as listener:
        viewer = Viewer(module.feed, options.labels)
        # What each filter on the page leaves out is for the page to say.
        logging.getLogger("robofeed.pipeline.choosing").setLevel(logging.ERROR)
        with serving(viewer, listener) as address, suppress(KeyboardInterrupt):
            print(printable(f"Labels are saved in {viewer.labels.path}"))
            print(f"Open {address} in a browser. Ctrl+C stops the viewer.", flush=True)
            while True:
                time.sleep(3600)

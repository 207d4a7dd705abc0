"""Write the chosen episodes as a LeRobot dataset, unnormalized. A stopped run goes on where it was."""

from ..formats.lerobot.writer import PATHS
from ..pipeline.exporting.options import CODEC_NAMES
from .executors import add_executor_options, executor_of
from .tools import parse, tool_parser


def run(command: str, arguments: list[str]) -> None:
    parser = tool_parser(command, __doc__, prints_facts=False)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--version", choices=PATHS, default="v3.0", help="default: v3.0; openpi and GR00T need v2.1"
    )
    parser.add_argument("--fps", type=float, help="steps per second; default: the dataset's own")
    parser.add_argument(
        "--features",
        nargs="+",
        metavar="NAME",
        help="what to write beside cameras and tasks; default: all",
    )
    parser.add_argument(
        "--split",
        choices=["train", "val", "test"],
        help="write only this split; default: all episodes",
    )
    parser.add_argument(
        "--codec", choices=CODEC_NAMES, default="h264", help="default: h264; png loses nothing"
    )
    parser.add_argument(
        "--crf",
        type=int,
        help="the video's quality, where lower is better; default: 20 for h264, 30 for av1",
    )
    add_executor_options(parser)
    options, module = parse(parser, arguments)
    chosen = ("version", "fps", "features", "split", "codec", "crf")
    with executor_of(options) as executor:
        module.export(options.out, executor=executor, **{n: vars(options)[n] for n in chosen})

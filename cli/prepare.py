"""Do all that a first start would, in parallel: index, unpack, cache frames, embed, fit statistics.

A run that was stopped goes on where it was.
"""

from .executors import add_executor_options, executor_of
from .printing import counted, print_json, printable
from .tools import datasets_of, parse, tool_parser


def run(command: str, arguments: list[str]) -> None:
    parser = tool_parser(command, __doc__)
    add_executor_options(parser)
    options, module = parse(parser, arguments)
    with executor_of(options) as executor:
        module.prepare(executor)
    reports = {}
    for name, dataset in datasets_of(module).items():
        data = dataset.feed.data
        episodes, steps, cache = len(data.lengths), int(data.lengths.sum()), data.recorded.cache
        reports[name] = {"episodes": episodes, "steps": steps, "cache": str(cache.folder)}
        if not options.json:
            line = f"Prepared {counted(episodes, 'episode')}, {counted(steps, 'step')}, in {cache.folder}"
            print(printable(f"{name}: {line}" if name else line))
    if options.json:
        print_json(reports)

"""Samples per CPU second on one thread, beside the original loaders where they are at hand."""

import argparse
import os
import tempfile
from importlib import import_module
from pathlib import Path

from harness import compare, report, use_one_thread

SUITES = ["aloha", "dppo", "hma", "dynamo", "lerobot_data", "robomimic_data", "pusht", "rlds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"of {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="run the workloads with this in their name")
    options = parser.parse_args()
    use_one_thread()
    for suite in options.suites:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["ROBOFEED_CACHE"] = str(Path(folder, "cache"))
            for workload in import_module(suite).workloads(Path(folder)):
                if options.only in workload.name:
                    print(report(workload, compare(workload, options.rounds)), flush=True)


if __name__ == "__main__":
    main()

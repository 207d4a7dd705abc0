"""Runs every Python, YAML and `robofeed` example of the docs, in the order of its page."""

import contextlib
import glob
import os
import re
import shlex
from pathlib import Path

import pytest
import stores
from helpers import TESTS

from robofeed.cli import main
from robofeed.formats.registry import BUILT_IN

PAGES = [*sorted(TESTS.parent.glob("*.md")), *sorted((TESTS.parent / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(python|yaml|bash)\n(.*?)^```", re.M | re.S)


def run_command(words):
    words = [match for word in words for match in (glob.glob(word) or [word])]  # noqa: PTH207
    short = ["--seconds=0.05"] if words[0] == "bench" else []
    short += ["--trainer.max_steps=2"] if words[0] == "fit" else []
    with contextlib.suppress(SystemExit) if "--print_config" in words else contextlib.nullcontext():
        assert main([words[0], *words[1:], *short]) == 0, words


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.stem
)
def test_examples_run(page, examples, request):
    if "s3://my-lab" in page.read_text():
        s3 = request.getfixturevalue("s3")
        s3.bucket = "my-lab"
        s3.send("PUT", "")
        s3.upload(examples / "lerobot")
        access = {
            "ENDPOINT_URL": s3.url,
            "ACCESS_KEY_ID": stores.KEY,
            "SECRET_ACCESS_KEY": stores.SECRET,
        }
        os.environ.update({f"AWS_{name}": value for name, value in access.items()})
    Path("data").symlink_to(examples)
    namespace = {"__name__": "example"}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "yaml":
            Path("example.yaml").write_text(code)
            run_command(["fit", "--config", "example.yaml"])
        else:
            for line in code.replace("\\\n", " ").splitlines():
                program, *words = shlex.split(line, comments=True)
                assert program == "robofeed"
                run_command(words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    """`make docs` also checks the manual's anchors, and that its contents list every page."""
    for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_readme_lists_every_format():
    rows = re.findall(r"^\| \[`(\w+)`\]", (TESTS.parent / "README.md").read_text(), re.M)
    assert sorted(rows) == sorted(BUILT_IN)


def test_the_files_that_contributors_are_sent_to_exist():
    named = re.findall(
        r"`([a-z_/]+\.(?:py|md|yml|toml))`", (TESTS.parent / "CONTRIBUTING.md").read_text()
    )
    assert len(named) > 10
    assert [name for name in named if not (TESTS.parent / name).is_file()] == []

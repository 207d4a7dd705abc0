"""The benchmark runs, and its check of the data can fail. No figure of it is judged here."""

import os
import sys
from dataclasses import replace

import fakes
import pytest
from helpers import TESTS
from warm_starts import warm_python

BENCHMARKS = TESTS.parent / "benchmarks"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def test_without_the_originals_it_runs_against_the_floor():
    os.environ.pop("ROBOFEED_REFERENCE", None)
    run = warm_python(BENCHMARKS / "run.py", "dynamo", "--only=60-d", "--rounds=1")
    assert run.returncode == 0, run.stderr
    name, *cells = (cell.strip() for cell in run.stdout.splitlines()[-1].split("|")[1:-1])
    assert name == "DynaMo 60-d states"
    assert [position for position, cell in enumerate(cells) if not cell] == [0, 2, 5]


@pytest.mark.skipif(not (TESTS.parent / ".git").exists(), reason="needs the git history")
def test_it_runs_beside_another_commit(tmp_path):
    root = fakes.write_aloha(tmp_path)
    run = warm_python(BENCHMARKS / "against.py", "--commit=HEAD", "--rounds=1", "--roots", root)
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines()[-1].count(" s) |") == 2
    assert "other batches" not in run.stdout


def test_the_gpu_benchmark_runs_on_whatever_device_there_is():
    run = warm_python(BENCHMARKS / "gpu.py", "states", "--seconds=0.05")
    assert run.returncode == 0, run.stderr
    assert [row.split(" | ")[1] for row in run.stdout.splitlines()[-3:]] == [
        "floor",
        "default",
        "resident",
    ]


def test_the_cost_of_the_table_is_measured():
    run = warm_python(BENCHMARKS / "choosing.py", "--episodes=50", "--rounds=1")
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("first start") == 3


def test_the_cost_of_the_steps_for_a_vla_is_measured():
    run = warm_python(BENCHMARKS / "vla.py", "--rounds=1", "--steps=50")
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("batches a CPU second") == 13


def test_contenders_that_give_other_data_are_caught(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    os.environ.pop("ROBOFEED_REFERENCE", None)
    import harness

    workload = harness.workloads_of("dynamo", tmp_path)[0]
    workload.check(floor := workload.floor(), None)
    with pytest.raises(AssertionError, match="Not equal"):
        workload.check(replace(floor, read=lambda indices: floor(indices + 1)), None)
    samples = list(zip(*next(iter(workload.ours().predict_dataloader())), strict=True))
    workload.peer = harness.Peer("a copy", list)
    workload.check(floor, samples)
    with pytest.raises(AssertionError, match="not equal"):
        workload.check(floor, samples[1:])


def test_transitions_are_measured_against_minaris_own():
    pytest.importorskip("minari", reason="Minari needs Python 3.11")
    tiny = ["--episodes=4", "--steps=5", "--batch_size=4", "--seconds=0.02"]
    run = warm_python(BENCHMARKS / "offline_rl.py", *tiny)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("x) |") == 6


def test_an_export_is_measured_beside_bare_decoding_and_encoding():
    run = warm_python(BENCHMARKS / "export.py", "--steps=2", "--rounds=1", "--only=H.264")
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines()[-1].startswith("| H.264 |")

"""`shuffle_window` as a user sets it, in one process and as two nodes with two ranks each."""

import os
import socket
import subprocess
import sys

import pytest
import torch
from helpers import TESTS, anchors, assert_same, everything
from runs import SaveEverywhere, fit
from windows_job import KINDS, LENGTHS, windowed, write_data

from robofeed.datamodules import MixtureDataModule, create
from robofeed.episodes import DatasetError

pytestmark = pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
ALL_SAMPLES = [(episode, step) for episode, n in enumerate(LENGTHS) for step in range(n)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


def most_open(batches):
    """The most episodes that are between their first and their last sample at one time."""
    episodes = everything(batches)["episode_index"].tolist()
    return max(len({*episodes[: at + 1]} & {*episodes[at:]}) for at in range(len(episodes)))


def as_sets(*ranks):
    """Each step's samples over all ranks."""
    return [sorted(anchors(everything(step))) for step in zip(*ranks, strict=True)]


def test_each_pass_gives_each_sample_once_from_a_few_episodes_at_a_time(folder):
    loader = windowed("plain", folder).train_dataloader()
    passes = [list(loader), list(loader)]
    assert [sorted(anchors(everything(each))) for each in passes] == [ALL_SAMPLES] * 2
    assert [most_open(each) for each in passes] == [3, 3]
    assert as_sets(passes[0]) != as_sets(passes[1])


@pytest.mark.parametrize("kind", KINDS)
def test_every_checkpoint_resumes_exactly_and_workers_change_nothing(folder, kind):
    saver = SaveEverywhere("checkpoints")
    unbroken = fit(windowed(kind, folder, num_workers=1), callbacks=[saver], max_epochs=2)["train"]
    assert most_open(unbroken[: len(unbroken) // 2]) == 3
    for path, done in list(saver.saved.items())[::5]:
        resumed = fit(windowed(kind, folder), ckpt_path=path, max_epochs=2)["train"]
        assert_same(resumed, unbroken[done:])


@pytest.mark.parametrize("kind", ["plain", "mixed"])
@pytest.mark.parametrize(("then", "now"), [(3, 4), (3, None), (None, 3)])
def test_another_window_on_resuming_is_a_change(folder, kind, then, now):
    next(iter((module := windowed(kind, folder, shuffle_window=then)).train_dataloader()))
    state, message = module.state_dict(), f"shuffle_window was {then} and is {now}"
    if then is None:  # As the first release saved it.
        del state["layout"], state["settings"]["shuffle_window"]
    (module := windowed(kind, folder, shuffle_window=now)).load_state_dict(state)
    with pytest.raises(DatasetError, match=message):
        next(iter(module.train_dataloader()))
    module.allow_data_change = True
    with pytest.warns(UserWarning, match=message):
        next(iter(module.train_dataloader()))


def test_a_run_keeps_its_lanes_unless_it_starts_afresh_or_changes(folder):
    next(iter((module := windowed("plain", folder)).train_dataloader()))
    state = module.state_dict() | {"layout": {"is_lazy": True, "lanes": 2}}

    def lanes_after(work, **options):
        (module := windowed("plain", folder, **options)).load_state_dict(state)
        work(module)
        return module.state_dict()["layout"]["lanes"]

    assert lanes_after(lambda module: list(module.train_dataloader())) == 2
    assert lanes_after(lambda module: fit(module, max_steps=1)) == 1
    with pytest.warns(UserWarning, match="shuffle_window was 3 and is 4"):
        changed = {"shuffle_window": 4, "allow_data_change": True}
        assert lanes_after(lambda module: list(module.train_dataloader()), **changed) == 1


def test_a_mixture_refuses_a_window_that_it_cannot_keep(folder):
    member = create("aloha", root=folder / "large", shuffle_window=2)
    with pytest.raises(DatasetError, match="large: a mixture cannot use the `shuffle_window`"):
        MixtureDataModule({"large": member})
    with pytest.raises(DatasetError, match="an episode for each of 2 datasets, found 1"):
        windowed("mixed", folder, shuffle_window=1).train_dataloader()


def run_nodes(folder, out, launcher):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    processes = []
    for node in (0, 1):
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        command = [TESTS / "windows_job.py", folder, out, launcher]
        if launcher == "torchrun":
            command = [*torchrun, f"--node-rank={node}", *command]
        else:
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            environment |= {"NODE_RANK": str(node)}
        with (out / f"node_{node}.log").open("w") as log:
            streams = {"stdout": log, "stderr": log, "start_new_session": True}
            processes.append(
                subprocess.Popen([sys.executable, *command], env=environment, **streams)
            )
    try:
        statuses = [process.wait(240) for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, 9)
    assert statuses == [0, 0], (out / "node_0.log").read_text()[-3000:]
    return [torch.load(out / f"rank_{rank}.pt", weights_only=False) for rank in range(4)]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize("launcher", ["torchrun", "lightning"])
def test_two_nodes_get_different_episodes_and_one_process_goes_on_exactly(
    folder, tmp_path, launcher
):
    module = windowed("plain", folder)
    next(iter(module.train_dataloader()))
    torch.save(module.state_dict(), tmp_path / "one_node.pt")
    ranks = run_nodes(folder, tmp_path, launcher)

    steps = as_sets(*(rank["plain"] for rank in ranks))
    assert sorted(sample for step in steps for sample in step) == ALL_SAMPLES
    for loop in ("fabric", "bare", *["manual", "accelerate"] * (launcher == "torchrun")):
        assert_same([rank[loop] for rank in ranks], [rank["plain"] for rank in ranks])
    for kind in KINDS:
        nodes = [
            [everything(step) for step in zip(first[kind], second[kind], strict=True)]
            for first, second in (ranks[:2], ranks[2:])
        ]
        episodes = [set(everything(node)["episode_index"].tolist()) for node in nodes]
        assert len(episodes[0] & episodes[1]) <= (1 if kind in ("plain", "weighted") else 2)
        for rank in ranks:
            assert most_open(rank[kind]) <= 3
        alone = fit(windowed(kind, folder), ckpt_path=tmp_path / kind / "2.ckpt", max_epochs=1)
        assert as_sets(alone["train"]) == as_sets(*(rank[kind] for rank in ranks))[3:]

    assert as_sets(*(rank["grown"] for rank in ranks)) == as_sets(module.train_dataloader())
    assert "began on 1 node(s)" in ranks[0]["warning"]

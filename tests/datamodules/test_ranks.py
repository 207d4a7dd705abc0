"""Two real processes over gloo: on one node through Lightning, and as two nodes under torchrun."""

import os
import socket
import subprocess
import sys

import fakes
import pytest
import runs
import torch
from helpers import TESTS, anchors, assert_same, everything, trainer
from runs import SaveEverywhere, data, fit

from robofeed.demo import Policy

KINDS = ("images", "masks", "mixed", "domains", "balanced")


def commands(nodes, arguments):
    if nodes == 1:
        return [[sys.executable, *arguments]]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    return [[*torchrun, f"--node-rank={node}", *arguments] for node in (0, 1)]


def run_ranks(folder, out, nodes):
    processes = []
    for node, command in enumerate(
        commands(nodes, [TESTS / "ranks_job.py", folder, out, str(nodes)])
    ):
        environment = os.environ | {
            "ROBOFEED_CACHE": str(out / f"cache_{node}"),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        with (out / f"node_{node}.log").open("w") as log:
            processes.append(
                subprocess.Popen(
                    command, env=environment, stdout=log, stderr=log, start_new_session=True
                )
            )
    try:
        statuses = [process.wait(240) for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, 9)
    assert statuses == [0] * nodes, (out / "node_0.log").read_text()[-3000:]
    return [torch.load(out / f"rank_{rank}.pt", weights_only=False) for rank in (0, 1)]


def merged(first, second):
    """The batches of two ranks as those of one."""

    def alternate(a, b):
        return (
            torch.stack([a, b], 1).flatten(0, 1)
            if torch.is_tensor(a)
            else [*sum(zip(a, b, strict=True), ())]
        )

    return [
        {key: alternate(a[key], b[key]) for key in a} for a, b in zip(first, second, strict=True)
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize("nodes", [1, 2])
def test_two_ranks(tmp_path, nodes):
    folder, single = runs.write_data(tmp_path / "data"), {}
    fakes.write_aloha(folder / "tiny", fakes.episodes([6, 1], cameras=0))
    runs.Recording(folder / "growing").up_to(4)
    for kind in KINDS:
        single[kind] = fit(
            data(kind, folder), callbacks=[saver := SaveEverywhere(tmp_path / kind)], max_epochs=2
        )
        list(saver.saved)[1].rename(folder / f"{kind}.ckpt")
    (out := tmp_path / "out").mkdir()
    ranks = run_ranks(folder, out, nodes)

    for flag in (True, False):
        check_shards(folder, [rank[flag] for rank in ranks])
    for kind in KINDS if nodes == 1 else ["mixed"]:
        check_resuming(folder, kind, single[kind], [rank[kind] for rank in ranks])
    assert_same(merged(*(rank["fabric"] for rank in ranks)), single["images"]["train"][:4])
    alone = fit(data("images", folder, device="cpu"), max_epochs=2)["train"]
    assert_same(merged(*(rank["device"] for rank in ranks)), alone)
    alone = fit(data("images", folder, device="cpu", resident=True), max_epochs=2)["train"]
    assert_same(merged(*(rank["resident"] for rank in ranks)), alone)
    assert_same([rank["tensor_parallel"] for rank in ranks], [single["images"]["train"][:4]] * 2)
    assert_same(merged(*(rank["accelerate"]["train"] for rank in ranks)), single["images"]["train"])
    for rank in ranks:
        assert_same(rank["accelerate"]["val"] * 2, rank[True]["val"])
    assert [anchors(everything(rank["tiny"]["val"])) for rank in ranks] == [[(1, 0)]] * 2

    check_growth([rank["growing"] for rank in ranks])
    assert [rank["uneven"] for rank in ranks] == [["episode_2.hdf5"]] * 2

    assert (len(ranks[0]["refused"]), ranks[1]["apart"]) == (2, 2)
    assert "the number of episodes is 4 here and 3 on rank 0" in ranks[1]["refused"][0]
    assert "seed is 1 here and 0 on rank 0" in ranks[1]["refused"][1]
    module = data("images", folder, val_fraction=0.25, test_fraction=0.25)
    for rank in ranks:
        assert_same(rank["alone"], list(data("images", folder).predict_dataloader()))
        assert sorted(rank["gathered"]) == anchors(everything(module.val_dataloader()))

    # Each node has its own cache, and embeds one frame to learn the shape and then all 27, once.
    assert [rank["embedded"] for rank in ranks] == [27, 27]
    assert sorted((out / "encoded.log").read_text().split()) == ["1"] * nodes + ["27"] * nodes

    module = data("images", folder, val_fraction=0.25)
    torch.manual_seed(0)
    (metric,) = trainer().validate(Policy().size_for(module), module, verbose=False)
    assert len(module.val_dataloader().dataset) % 2 == 1
    assert [rank["metric"] for rank in ranks] == [pytest.approx(metric, rel=1e-6)] * 2


def check_growth(ranks):
    """Epochs have 4, 8 and, after resuming, 12 episodes, and the ranks share each sample out."""
    sides = ranks[0]["sides"]
    assert (len(sides), ranks[1]["sides"]) == (12, sides)
    batches = merged(*(rank["train"] + rank["resumed"] for rank in ranks))
    found = [anchor for batch in batches for anchor in anchors(batch)]
    for count in (4, 8, 12):
        expected = [(e, t) for e in range(count) if sides[e] == "train" for t in range(4)]
        epoch, found = found[: len(expected)], found[len(expected) :]
        assert sorted(epoch) == expected


def check_shards(folder, ranks):
    module = data("images", folder, val_fraction=0.25, test_fraction=0.25)
    assert ranks[0]["state"] == ranks[1]["state"]
    assert ranks[0]["state"]["stats"] == module.state_dict()["stats"]
    assert ranks[0]["state"]["data"]["split"]["val"] == module.val_episodes
    batches = merged(ranks[0]["train"], ranks[1]["train"])
    epochs = [
        anchors(everything(part))
        for part in (batches[: len(batches) // 2], batches[len(batches) // 2 :])
    ]
    assert epochs[0] != epochs[1] and all(len(set(epoch)) == len(epoch) == 12 for epoch in epochs)
    for stage, repeats in (("val", 2), ("test", 1), ("predict", 1)):
        assert len(ranks[0][stage]) == len(ranks[1][stage])
        expected = anchors(everything(getattr(module, f"{stage}_dataloader")()))
        assert sorted(anchors(everything(ranks[0][stage] + ranks[1][stage]))) == sorted(
            expected * repeats
        )


def check_resuming(folder, kind, single, ranks):
    assert_same(merged(ranks[0]["train"], ranks[1]["train"]), single["train"])
    assert_same(merged(ranks[0]["from_one"], ranks[1]["from_one"]), single["train"][2:])
    counted = [
        sum(len(next(iter(batch.values()))) for batch in seen["val"]) for seen in (single, *ranks)
    ]
    assert counted[0] == counted[1] + counted[2]
    for rank in ranks:
        assert len(rank["resumed"]) >= 3
        for (_, done), batches in rank["resumed"].items():
            assert_same(batches, rank["train"][done:])
    path, done = list(ranks[0]["resumed"])[1]
    assert_same(
        fit(data(kind, folder), ckpt_path=path, max_epochs=2)["train"], single["train"][done:]
    )

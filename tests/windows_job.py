"""The data of `test_shuffle_window.py`, and what each of its four ranks runs."""

import os
import sys
import warnings
from pathlib import Path

import fakes
import torch
from accelerate import Accelerator
from lightning import Fabric
from runs import SaveEverywhere, fit

from robofeed.datamodules import MixtureDataModule, create

KINDS = ("plain", "weighted", "mixed", "unmixed")
LENGTHS = [5, 9, 7, 6, 4, 8, 6, 5, 7, 9, 8, 6]


def write_data(folder):
    for name, lengths in (("large", LENGTHS), ("small", [4, 3, 5, 4])):
        fakes.write_aloha(folder / name, fakes.episodes(lengths, cameras=0))
    return folder


def windowed(kind, folder, **options):
    options = {"batch_size": 8, "shuffle_window": 3, "val_fraction": 0} | options
    if kind in ("plain", "weighted"):
        weight_by = "length" if kind == "weighted" else None
        return create("aloha", root=folder / "large", weight_by=weight_by, **options)
    datasets = {name: create("aloha", root=folder / name) for name in ("large", "small")}
    weights = {"large": 2, "small": 1}
    return MixtureDataModule(datasets, weights=weights, mix_batches=kind == "mixed", **options)


def main(folder, out, launcher):
    ddp, seen = {"strategy": "ddp", "devices": 2, "num_nodes": 2}, {}

    def data(kind="plain"):
        return windowed(kind, folder, batch_size=2)

    for kind in KINDS:
        saver = SaveEverywhere(out / kind)
        seen[kind] = fit(data(kind), callbacks=[saver], max_epochs=1, **ddp)["train"]
    seen["bare"] = fit(data().train_dataloader(), max_epochs=1, **ddp)["train"]
    (fabric := Fabric(accelerator="cpu", **ddp)).launch()
    seen["fabric"] = list(fabric.setup_dataloaders(data().train_dataloader()))
    if launcher == "torchrun":
        seen["manual"] = list(data().train_dataloader())
        seen["accelerate"] = list(Accelerator(cpu=True).prepare(data().train_dataloader()))

    (grown := data()).load_state_dict(torch.load(out / "one_node.pt"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen["grown"] = list(fabric.setup_dataloaders(grown.train_dataloader()))
    seen["warning"] = " ".join(str(each.message) for each in caught)

    torch.save(seen, out / f"rank_{fabric.global_rank}.pt")
    fabric.barrier()
    os._exit(0)  # Gloo can hang in the interpreter's teardown.


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])

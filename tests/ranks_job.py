"""What each rank of `test_ranks.py` runs. It saves all that it saw."""

import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from helpers import Recorder, anchors, trainer
from lightning import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch import Callback
from lightning.pytorch.utilities import CombinedLoader
from runs import Recording, SaveEverywhere, data, fit

from robofeed.datamodules import create
from robofeed.demo import Policy
from robofeed.episodes import DatasetError

folder, out, nodes = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
ddp = {"strategy": "ddp", "devices": 2 // nodes, "num_nodes": nodes}
results = {}


class LoggedEncoder(torch.nn.AdaptiveAvgPool2d):
    def forward(self, images):
        with (out / "encoded.log").open("a") as log:
            log.write(f"{len(images)}\n")
        return super().forward(images)


for flag in (True, False):
    module, model = (
        data("images", folder, batch_size=2, val_fraction=0.25, test_fraction=0.25),
        Recorder(),
    )
    run = trainer(max_epochs=2, use_distributed_sampler=flag, **ddp)
    run.fit(model, module)
    run.test(model, module, verbose=False)
    run.predict(model, module)
    results[flag] = model.seen | {"state": module.state_dict()}

# Both ranks ask before `prepare_data` could hold one of them back.
embedded = create("aloha", root=folder / "aloha", encoder=LoggedEncoder(1))
results["embedded"] = len(embedded.predict_dataloader().dataset)

for kind in ("images", "masks", "mixed", "domains", "balanced") if nodes == 1 else ("mixed",):
    saver = SaveEverywhere(out / kind)
    unbroken = fit(data(kind, folder, batch_size=2), callbacks=[saver], max_epochs=2, **ddp)
    resumed = {
        (str(path), done): fit(
            data(kind, folder, batch_size=2), ckpt_path=path, max_epochs=2, **ddp
        )["train"]
        for path, done in list(saver.saved.items())[:: 1 if kind == "images" else 3]
    }
    from_one = fit(
        data(kind, folder, batch_size=2), ckpt_path=folder / f"{kind}.ckpt", max_epochs=2, **ddp
    )
    results[kind] = unbroken | {"resumed": resumed, "from_one": from_one["train"]}

there = data("images", folder, batch_size=2, device="auto")
results["device"] = fit(there, max_epochs=2, **ddp)["train"]
there = data("images", folder, batch_size=2, resident=True)
results["resident"] = fit(there, max_epochs=2, **ddp)["train"]

growing = create("aloha", root=folder / "growing", batch_size=2, val_fraction=0.3)
callbacks = [
    Recording(folder / "growing", "on_train_epoch_end"),
    saver := SaveEverywhere(out / "growing"),
]
results["growing"] = fit(growing, callbacks=callbacks, max_epochs=2, **ddp)
again = create("aloha", root=folder / "growing", batch_size=2, val_fraction=0.3)
results["growing"]["resumed"] = fit(again, ckpt_path=list(saver.saved)[-1], max_epochs=3, **ddp)[
    "train"
]
results["growing"]["sides"] = growing.table.split.tolist()

# Each rank's copy has another number of episodes so far.
rank = torch.distributed.get_rank()
uneven = create("aloha", root=(recording := Recording(out / f"copy_{rank}")).up_to(2))
assert len(uneven.episodes) == 2
recording.up_to(3 + rank)
results["uneven"] = uneven.refresh()

results["refused"] = []
longer = create("aloha", root=recording.root, batch_size=2, allow_data_change=True)
for other in (longer, data("mixed", folder, seed=rank)):
    try:
        fit(other, max_epochs=1, **ddp)
    except DatasetError as error:
        results["refused"].append(str(error))

trainer().predict(model := Recorder(), data("images", folder))
results["alone"] = model.seen["predict"]


class Curious(Callback):
    def setup(self, trainer, module, stage):
        if trainer.is_global_zero:
            trainer.datamodule.setup(stage)

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero:
            next(iter(CombinedLoader([trainer.datamodule.train_dataloader()])))


apart = data("images", folder, seed=rank, allow_data_change=True)
results["apart"] = len(fit(apart, max_steps=2, callbacks=[Curious()], **ddp)["train"])

tiny = create("aloha", root=folder / "tiny", val_fraction=0.5)
results["tiny"] = fit(tiny, max_epochs=1, **ddp)

module = data("images", folder, batch_size=2, val_fraction=0.25)
torch.manual_seed(0)
(results["metric"],) = trainer(**ddp).validate(Policy().size_for(module), module, verbose=False)

fabric = Fabric(accelerator="cpu", **ddp)
fabric.launch()
results["fabric"] = list(
    fabric.setup_dataloaders(data("images", folder, batch_size=2).train_dataloader())
)

module = data("images", folder, batch_size=2, val_fraction=0.25, test_fraction=0.25)
accelerator = Accelerator(cpu=True)
train, val = accelerator.prepare(
    data("images", folder, batch_size=2).train_dataloader(), module.val_dataloader()
)
results["accelerate"] = {"train": [*train, *train], "val": list(val)}
results["gathered"] = [
    row
    for batch in val
    for row in accelerator.gather_for_metrics(anchors(batch), use_gather_object=True)
]

# Both ranks are one tensor-parallel group.
strategy = ModelParallelStrategy(
    lambda model, _: model, data_parallel_size=1, tensor_parallel_size=2
)
parallel = Fabric(accelerator="cpu", **ddp | {"strategy": strategy})
parallel.launch()
results["tensor_parallel"] = list(
    parallel.setup_dataloaders(data("images", folder).train_dataloader())
)

torch.save(results, out / f"rank_{fabric.global_rank}.pt")
fabric.barrier()
os._exit(0)  # Gloo can hang in the interpreter's teardown.

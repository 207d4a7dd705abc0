import json
import multiprocessing
import os
import shutil
from itertools import islice
from pathlib import Path

import fakes
import pytest
import runs
import torch
from helpers import Recorder, assert_same, everything, trainer
from lightning import Callback, Fabric
from runs import SaveEverywhere, data, fit
from warm_starts import warm_python

from robofeed.cli import main
from robofeed.collate import WindowCollator
from robofeed.datamodules import AlohaDataModule, create
from robofeed.episodes import DatasetError

pytestmark = pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return runs.write_data(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize(
    ("kind", "before", "after", "options"),
    [
        ("images", {}, {}, {"max_epochs": 3}),
        ("images", {"num_workers": 2}, {"num_workers": 2}, {"max_epochs": 2}),
        ("images", {}, {"num_workers": 1, "persistent_workers": False}, {"max_epochs": 2}),
        ("images", {"val_fraction": 0}, {"val_fraction": 0}, {"max_epochs": 2}),
        ("masks", {"num_workers": 2}, {}, {"max_epochs": 3}),
        ("masks", {}, {}, {"max_epochs": 3, "val_check_interval": 2}),
        ("masks", {}, {}, {"max_epochs": 3, "limit_train_batches": 2}),
        ("masks", {}, {}, {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}),
        ("masks", {}, {}, {"max_steps": 8}),
        ("masks", {"batches_per_epoch": 5}, {"batches_per_epoch": 5}, {"max_epochs": 2}),
        ("mixed", {}, {}, {"max_epochs": 2}),
        ("domains", {}, {}, {"max_epochs": 2}),
    ],
    ids=str,
)
@pytest.mark.parametrize("model", [Recorder, runs.Noisy])
def test_every_checkpoint_resumes_with_the_unbroken_runs_batches(
    folder, kind, before, after, options, model
):
    saver = SaveEverywhere("checkpoints")
    unbroken = fit(data(kind, folder, **before), model, callbacks=[saver], **options)["train"]
    assert len(saver.saved) > len(unbroken) >= 6
    for path, done in saver.saved.items():
        assert_same(
            fit(data(kind, folder, **after), model, path, **options)["train"], unbroken[done:]
        )


def test_step_based_training_has_fixed_epochs_that_walk_on_through_the_data(folder):
    module = data("images", folder, batches_per_epoch=7)
    seen = fit(module, max_steps=16, val_check_interval=8, check_val_every_n_epoch=None)
    assert_same(
        seen["train"], list(data("images", folder, batches_per_epoch=16).train_dataloader())
    )
    assert len(seen["val"]) == 2 * len(module.val_dataloader())


@pytest.mark.parametrize("kind", ["images", "domains"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_manual_loop_and_fabric_resume_through_state_dict(folder, kind, workers):
    unbroken = list(data(kind, folder, batches_per_epoch=30).train_dataloader())
    module, fabric = data(kind, folder, num_workers=workers), Fabric(accelerator="cpu")
    batches = iter(fabric.setup_dataloaders(module.train_dataloader()))
    assert_same([next(batches) for _ in range(3)], unbroken[:3])
    fabric.save("fabric.ckpt", {"data": module})
    fabric.load("fabric.ckpt", {"data": (resumed := data(kind, folder))})
    loader = resumed.train_dataloader()
    assert_same([*loader, *loader], unbroken[3 : 3 + 2 * len(loader)])


@pytest.mark.parametrize(
    ("saved_with", "message"),
    [
        ({}, None),
        ({"seed": 7}, "seed was 7"),
        ({"val_fraction": 0.5}, "built before they were loaded"),
    ],
)
@pytest.mark.parametrize("option", [("val_batch_size", 3), ("transforms", [])])
def test_a_held_loader_meets_a_state_that_is_loaded_after_an_option_was_set(
    folder, saved_with, message, option
):
    batches = iter((saved := data("images", folder, **saved_with)).train_dataloader())
    next(batches)
    loader = (module := data("images", folder)).train_dataloader()
    setattr(module, *option)
    module.load_state_dict(saved.state_dict())
    if message:
        with pytest.raises(DatasetError, match=message):
            next(iter(loader))
    else:
        assert_same(next(iter(loader)), next(batches))


def test_an_iteration_that_outlives_a_load_is_pointed_out(folder):
    batches = iter(loader := (module := data("images", folder)).train_dataloader())
    _, state, second = next(batches), module.state_dict(), next(batches)
    module.load_state_dict(state)
    with pytest.warns(UserWarning, match="A state was loaded during this iteration"):
        next(batches)
    assert_same(next(iter(loader)), second)


def test_another_batch_size_goes_on_from_the_same_sample(folder):
    whole = everything(data("images", folder, batch_size=1).train_dataloader())
    fit(data("images", folder), max_steps=2, callbacks=[saver := SaveEverywhere("checkpoints")])
    rest = fit(data("images", folder, batch_size=2), ckpt_path=list(saver.saved)[1], max_steps=5)[
        "train"
    ]
    assert_same(everything(rest), {key: values[8:14] for key, values in whole.items()})


def test_batches_stay_of_one_dataset_when_the_batch_size_changes(folder):
    first, second = data("domains", folder, batch_size=3), data("domains", folder, batch_size=4)
    next(iter(first.train_dataloader()))
    second.load_state_dict(first.state_dict())
    assert all(len(set(batch["domain"])) == 1 for batch in second.train_dataloader())


class TestChangedData:
    @pytest.fixture
    def root(self, tmp_path):
        root = fakes.write_aloha(tmp_path / "data")
        run = trainer(max_epochs=1)
        run.fit(Recorder(), AlohaDataModule(root, val_fraction=0.3))
        run.save_checkpoint("run.ckpt")
        return root

    def resume(self, root, **options):
        module = AlohaDataModule(root, **{"val_fraction": 0.3} | options)
        return module, fit(module, ckpt_path="run.ckpt", max_epochs=2)["train"]

    def test_a_copy_elsewhere_is_the_same_data(self, root, tmp_path):
        copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)
        assert_same(self.resume(copy)[1], self.resume(root)[1])

    def test_what_changed_is_named(self, root):
        edited = fakes.episodes()[3]
        edited.actions[2, 0] += 1e-3
        fakes.write_aloha_file(root / "episode_3.hdf5", edited)
        (root / "episode_5.hdf5").rename(root / "new.hdf5")
        message = "added: 'new.hdf5'; episodes removed: 'episode_5.hdf5'; episodes edited: 'episode_3.hdf5'"
        with pytest.raises(DatasetError, match=f"{message}.*allow_data_change=True"):
            self.resume(root)
        module = AlohaDataModule(root, val_fraction=0.3)
        module.load_state_dict(torch.load("run.ckpt")["AlohaDataModule"])
        with pytest.raises(DatasetError, match=message):
            next(iter(module.train_dataloader()))

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"split_seed": 1}, "episodes moved to another split"),
            ({"seed": 1}, "seed was 42 and is 1"),
            ({"cameras": ["1", "0"]}, "features were"),
            ({"collate": WindowCollator(2, pad=False)}, "the number of samples was 78 and is 66"),
        ],
    )
    def test_so_are_options_that_change_the_stream(self, root, options, message):
        with pytest.raises(DatasetError, match=message):
            self.resume(root, **options)

    def test_going_on_keeps_each_known_episode_in_its_split(self, root):
        before = AlohaDataModule(root, val_fraction=0.3).val_episodes
        fakes.write_aloha(root / "a", fakes.episodes([4, 4, 4]))
        assert not set(before) <= set(AlohaDataModule(root, val_fraction=0.3).val_episodes)
        with pytest.warns(UserWarning, match="episodes added: 'a/episode_0.hdf5'"):
            module, batches = self.resume(root, allow_data_change=True)
        assert batches and [e for e in module.val_episodes if not e.startswith("a/")] == before

    def test_fine_tuning_starts_afresh_with_the_checkpoints_statistics(self, root, tmp_path):
        other, state = (
            fakes.write_aloha(tmp_path / "other", fakes.episodes([30, 40])),
            torch.load("run.ckpt"),
        )
        tuned = AlohaDataModule(other, val_fraction=0, batch_size=35)
        tuned.load_state_dict(state["AlohaDataModule"])
        AlohaDataModule(root, val_fraction=0.3).save_stats("stats.json")
        fresh = AlohaDataModule(other, val_fraction=0, batch_size=35, stats_file="stats.json")
        assert_same(fit(tuned, max_epochs=4)["train"], fit(fresh, max_epochs=4)["train"])

    def test_another_format_gets_the_checkpoints_statistics_too(self, root, tmp_path):
        other = create("zarr", root=fakes.write_zarr(tmp_path / "z", fakes.episodes([30, 9])))
        trainer().predict(model := Recorder(), other, ckpt_path="run.ckpt")
        expected = AlohaDataModule(root, val_fraction=0.3).normalizer.normalize(
            "action", fakes.action(0, 1)
        )
        assert_same(model.seen["predict"][0]["action"][1, 0], expected)

    def test_the_command_line_tests_on_data_without_training_episodes(self, root):
        assert main(["fit", "--data.root", str(root), "--trainer.max_steps=1"]) == 0
        (path,) = Path("lightning_logs").rglob("*.ckpt")
        everything_held_out = ["--data.val_fraction=0", "--data.test_fraction=1"]
        with pytest.warns(UserWarning, match="was trained on these test episodes"):
            assert (
                main(
                    ["test", "--data.root", str(root), *everything_held_out, f"--ckpt_path={path}"]
                )
                == 0
            )

    def test_evaluating_other_data_just_works_and_a_leak_is_pointed_out(self, root, tmp_path):
        other = AlohaDataModule(
            fakes.write_aloha(tmp_path / "other", fakes.episodes([30])),
            val_fraction=0,
            test_fraction=1,
        )
        trainer().test(model := Recorder(), other, ckpt_path="run.ckpt", verbose=False)
        assert len(everything(model.seen["test"])["action"]) == 30
        with pytest.warns(UserWarning, match="was trained on these val episodes"):
            trainer().validate(
                Recorder(),
                AlohaDataModule(root, val_fraction=0.5),
                ckpt_path="run.ckpt",
                verbose=False,
            )


def test_a_run_that_is_killed_again_and_again_ends_with_the_same_weights(folder):
    command = [
        "fit",
        "-c",
        "act_diffusion",
        "-c",
        "preemptible",
        "--data.root",
        str(folder / "aloha"),
    ]
    command += [
        "--data.batch_size=4",
        "--trainer.max_epochs=5",
        "--trainer.callbacks.every_n_train_steps=5",
    ]
    assert main(command) == 0
    unbroken = torch.load("run/checkpoints/last.ckpt")
    shutil.rmtree("run")
    for preempt, status in (("7 SIGKILL", -9), ("11 SIGTERM", 143), ("18 SIGKILL", -9)):
        os.environ["PREEMPT"] = preempt
        extra = "--trainer.callbacks+=" + json.dumps({"class_path": "runs.Preempt"})
        result = warm_python("-m", "robofeed.cli", *command, extra)
        assert result.returncode == status, result.stderr[-2000:]
    assert torch.load("run/checkpoints/last.ckpt")["global_step"] == 15
    assert main(command) == 0
    resumed = torch.load(Path("run/checkpoints/last.ckpt"))
    assert resumed["global_step"] == unbroken["global_step"] == 20
    assert_same(dict(resumed["state_dict"]), dict(unbroken["state_dict"]))


@pytest.mark.parametrize("at", [0, 2, 4])
def test_a_look_during_an_epoch_costs_no_batch(folder, at):
    expected = list(data("masks", folder, batches_per_epoch=10).train_dataloader())
    module, seen = data("masks", folder, batches_per_epoch=5), []
    for _ in range(2):
        for number, batch in enumerate(module.train_dataloader()):
            seen.append(batch)
            if number == at:
                list(islice(module.train_dataloader(), 4))
    assert_same(seen, expected)


def test_a_look_leaves_the_workers_to_the_running_iteration(folder):
    expected = list(data("masks", folder, batches_per_epoch=8).train_dataloader())
    loader, seen = data("masks", folder, batches_per_epoch=4, num_workers=1).train_dataloader(), []
    for _ in range(2):
        for batch in loader:
            seen.append(batch)
            if len(seen) == 2:
                next(kept := iter(loader))
    assert_same(seen, expected)
    workers = multiprocessing.active_children()
    list(loader)
    assert set(multiprocessing.active_children()) == set(workers) and next(kept)


@pytest.mark.parametrize("length", [5, 50])
def test_an_iterator_that_is_kept_for_previews_turns_nothing_back(folder, length):
    expected = list(data("masks", folder, batches_per_epoch=16).train_dataloader())
    loader, seen = data("masks", folder, batches_per_epoch=length).train_dataloader(), []
    previews = iter(loader)
    for _ in range(3):
        next(previews)
        seen += islice(loader, 5)
    assert_same(seen, expected[1:])


@pytest.mark.parametrize("use", ["a look", "another trainer", "validation"])
def test_a_bare_loader_resumes_whatever_else_it_was_used_for(folder, tmp_path, use):
    def run(**options):
        module, path = data("masks", folder), options.pop("ckpt_path", None)
        loaders = [module.train_dataloader()] * (2 if use == "validation" else 1)
        if use == "a look":
            next(iter(loaders[0]))
        elif use == "another trainer" and not path:
            trainer(max_steps=2).fit(Recorder(), loaders[0])
        trainer(max_epochs=2, **options).fit(model := Recorder(), *loaders, ckpt_path=path)
        return model.seen["train"]

    unbroken = run(callbacks=[saver := SaveEverywhere(tmp_path)])
    for path, done in list(saver.saved.items())[1::2]:
        assert_same(run(ckpt_path=path), unbroken[done:])


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_step_that_takes_two_batches_repeats_none(folder, tmp_path, is_bare):
    class Greedy(Recorder):
        def training_step(self, dataloader_iter):
            for _ in range(2):
                loss = super().training_step(*next(dataloader_iter)[:2])
            return loss

    def run(**options):
        module = data("masks", folder, batches_per_epoch=4)
        given = module.train_dataloader() if is_bare else module
        return fit(given, Greedy, max_epochs=2, limit_val_batches=0, **options)["train"]

    unbroken = run(callbacks=[saver := SaveEverywhere(tmp_path)])
    assert_same(unbroken, list(data("masks", folder, batches_per_epoch=8).train_dataloader()))
    for path, done in list(saver.saved.items())[:3]:
        assert_same(run(ckpt_path=path)[:2], unbroken[done : done + 2])


def test_a_callback_may_look_at_a_whole_epoch(folder):
    class Measuring(Callback):
        def on_train_batch_end(self, trainer, *_):
            list(trainer.datamodule.train_dataloader())

    seen = fit(data("masks", folder), max_epochs=2, callbacks=[Measuring()])["train"]
    assert_same(seen, fit(data("masks", folder), max_epochs=2)["train"])

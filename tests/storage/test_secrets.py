"""No secret of a store is saved or shown."""

import json
import logging
import os
import traceback
from pathlib import Path

import pytest
import stores
import torch
from helpers import Recorder, all_samples, assert_same, trainer
from lightning.pytorch.loggers import CSVLogger

from robofeed.cli import main
from robofeed.datamodules import AlohaDataModule, MixtureDataModule
from robofeed.episodes import DatasetError

pytestmark = pytest.mark.usefixtures("short_waits")


def holds_secret(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    return [
        p.name
        for p in files
        if any(s.encode() in p.read_bytes() for s in (stores.SECRET, stores.KEY))
    ]


class Saving(AlohaDataModule):
    def __init__(self, url, storage_options):
        super().__init__(url, storage_options=storage_options)
        self.save_hyperparameters()


@pytest.mark.parametrize("kind", ["plain", "subclass", "mixture"])
def test_no_secret_reaches_a_checkpoint_a_logger_or_the_cache(s3, root, kind, caplog):
    caplog.set_level(logging.DEBUG, "robofeed")
    url, options = s3.upload(root), s3.options
    data = (
        Saving(url, options)
        if kind == "subclass"
        else AlohaDataModule(url, storage_options=options)
    )
    data = MixtureDataModule({"a": data}, storage_options=options) if kind == "mixture" else data
    run = trainer(max_steps=1, logger=CSVLogger("out"))
    run.fit(Recorder(), data)
    run.save_checkpoint("out/last.ckpt")
    assert holds_secret("out") == holds_secret(os.environ["ROBOFEED_CACHE"]) == []
    assert stores.SECRET not in caplog.text + repr(data.feed.options) + repr(data.hparams)
    saved = torch.load("out/last.ckpt", weights_only=True)["datamodule_hyper_parameters"]
    assert saved["storage_options"] == {"endpoint_url": s3.url}
    again = type(data).load_from_checkpoint("out/last.ckpt", storage_options=options)
    assert again.train_episodes == data.train_episodes


class OwnArguments(AlohaDataModule):
    def __init__(self, root: str, storage_options: dict | None = None):
        super().__init__(root, storage_options=storage_options)


@pytest.mark.parametrize("kind", [[], ["--data", f"{__name__}.OwnArguments"]])
def test_no_secret_reaches_a_saved_config(s3, root, kind, capsys):
    given = ["--data.root", s3.upload(root), "--data.storage_options", json.dumps(s3.options)]
    assert main(["fit", *kind, *given, "--trainer.max_steps=1", "--trainer.accelerator=cpu"]) == 0
    assert holds_secret(".") == []
    assert stores.SECRET not in "".join(capsys.readouterr())
    assert f"endpoint_url: {s3.url}" in next(Path().rglob("config.yaml")).read_text()


def test_no_secret_reaches_an_error(web, root, capsys):
    web.token, wrong = "sig=right", "open sesame/+"
    assert_same(
        all_samples("aloha", web.root, storage_options={"params": {"sig": "right"}}),
        all_samples("aloha", root),
    )
    for url, options in [
        (web.root, {"params": {"sig": wrong}}),
        (f"{web.root}?sig={wrong}", None),
        (web.root.replace("//", "//me:sesame@"), None),
        ("memory://me:open/sesame@cups", None),
        ("memory://cups?X-Signature=sesame", None),
        (web.root, f"sig={wrong}"),
    ]:
        with pytest.raises(DatasetError, match="credentials|storage_options") as raised:
            all_samples("aloha", url, storage_options=options)
        assert "sesame" not in "".join(traceback.format_exception(raised.value))
    for value in ('{"params": {"sig": "sesame"}}', "{key: sesame", "sesame"):
        assert main(["inspect", web.root, "--data.storage_options", value]) == 2
        assert "sesame" not in "".join(capsys.readouterr())
    for mistake in (["--data.batch_sise", "2"], ["--data.batch_size", "x"], ["--data.seed", "-1"]):
        given = ["--data.storage_options", '{"params": {"sig": "sesame"}}', *mistake]
        for command in (["fit", "--data", "aloha", "--data.root"], ["check", "--format", "aloha"]):
            assert main([*command, web.root, *given]) == 2
            assert "sesame" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("command", [["fit", "--config"], ["check"]])
def test_no_secret_is_quoted_from_a_slip_in_yaml_or_an_arguments_name(root, command, capsys):
    Path("a.yaml").write_text(f"data: {{class_path: aloha, init_args: {{root: '{root}'}}}}")
    assert main([*command, "a.yaml", "--storage_options", '{"secret": "sesame"}']) == 2
    Path("a.yaml").write_text("data:\n  storage_options: {secret: sesame: x}")
    assert main([*command, "a.yaml"]) == 2
    said = "".join(capsys.readouterr())
    assert "sesame" not in said and "--storage_options" in said and "line 2, column 35" in said

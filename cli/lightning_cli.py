"""`robofeed fit | validate | test | predict`: LightningCLI with short names and a default model."""

import pickle
import re
import signal
import warnings
from itertools import count
from pathlib import Path
from typing import Any

import fsspec
import jsonargparse
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn

from ..datamodules import RobotDataModule
from ..demo import Policy
from ..storage.remote import harmless
from .completing import completed
from .config_files import config_text
from .errors import UsageError
from .final_checkpoint import FinalCheckpoint
from .names import register_short_names
from .quiet import quiet_lightning, show_our_log
from .quoting import with_texts_quoted

_FOUND_BY_TRAINER = re.compile("last|hpc|registry(:.*)?")


class _Parser(LightningArgumentParser):
    def parse_path(self, path: Any, *arguments: Any, **options: Any) -> Any:
        file = jsonargparse.Path(path)
        text = config_text(Path(file.absolute))
        with file.relative_path_context():
            return self.parse_string(text, Path(path).name, *arguments, **options)


class _ConfigWithoutSecrets(SaveConfigCallback):
    """A user's DataModule may take `storage_options` as a plain dict, which the parser would save."""

    def __init__(self, parser: Any, config: Any, **options: Any) -> None:
        config = config.clone()
        for key in [key for key in config.keys() if key.endswith(".storage_options")]:  # noqa: SIM118
            config[key] = config[key] and harmless(config[key])
        super().__init__(parser, config, **options)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Without one of these loggers, the folder is not the run's own, and may be the user's.
        if not (self.already_saved or isinstance(trainer.logger, CSVLogger | TensorBoardLogger)):
            files, folder = fsspec.url_to_fs(trainer.log_dir or ".")
            names = (f"config{f'-v{number}' * bool(number)}.yaml" for number in count())
            self.config_filename = next(n for n in names if not files.exists(f"{folder}/{n}"))
        super().setup(trainer, pl_module, stage)


class RobofeedCLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"model": {"class_path": "robofeed.demo.Policy"}})

    def _parse_ckpt_path(self) -> None:
        try:
            super()._parse_ckpt_path()
        except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError) as error:
            path = self.config[self.config.subcommand].ckpt_path
            found = str(error).partition("\n")[0]
            raise UsageError(f"{path}: expected a checkpoint of plain data. {found}") from error

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except (ValueError, MisconfigurationException) as error:
            raise UsageError(str(error)) from error

    def after_instantiate_classes(self) -> None:
        if (path := self.config[str(self.subcommand)].get("ckpt_path")) == "best":
            raise UsageError("--ckpt_path: a new run knows no `best`. Give the file's path.")
        if isinstance(self.model, Policy):
            # Sizing reads a batch, which should not need statistics of the data's own.
            if path and not _FOUND_BY_TRAINER.fullmatch(str(path)):
                self.datamodule.adopt_checkpoint(path)
            elif not path and self.subcommand != "fit":
                rank_zero_warn("There is no --ckpt_path, so the built-in policy is untrained.")
            self.model.size_for(self.datamodule)

    def validate(self, **options: Any) -> None:
        self._require_episodes("val")
        self.trainer.validate(**options)

    def test(self, **options: Any) -> None:
        self._require_episodes("test")
        self.trainer.test(**options)

    def predict(self, **options: Any) -> None:
        predictions = self.trainer.predict(**options)
        suffix = f"_rank{self.trainer.global_rank}" if self.trainer.world_size > 1 else ""
        path = Path(self.trainer.log_dir or ".", f"predictions{suffix}.pt")
        if predictions is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(predictions, path)
            rank_zero_info(f"Predictions, one entry for each batch, are in {path}")

    def _require_episodes(self, split: str) -> None:
        if not getattr(self.datamodule, f"{split}_episodes"):
            raise UsageError(f"Expected {split} episodes, found none. Set --data.{split}_fraction.")


def run(command: str, arguments: list[str]) -> int:
    quiet_lightning()
    show_our_log()
    register_short_names()
    # The arguments come from the command line, but are completed first.
    warnings.filterwarnings("ignore", "LightningCLI's args parameter is intended")
    try:
        RobofeedCLI(
            LightningModule,
            RobotDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            seed_everything_default=42,
            save_config_callback=_ConfigWithoutSecrets,
            save_config_kwargs={"overwrite": True},
            trainer_defaults={"callbacks": [FinalCheckpoint()]},
            parser_class=_Parser,
            parser_kwargs={"prog": "robofeed", "exit_on_error": False},
            args=[command, *with_texts_quoted(completed(arguments))],
        )
    except MisconfigurationException as error:
        raise UsageError(str(error)) from error
    except SIGTERMException:
        # Lightning would exit with 0, and a scheduler would take the run for finished.
        return 128 + signal.SIGTERM
    return 0

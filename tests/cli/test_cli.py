import csv
import re
from pathlib import Path

import fakes
import pytest
import torch
import yaml
from helpers import TESTS, python
from PIL import Image

from robofeed.cli import main
from robofeed.datamodules import FormatDataModule, create
from robofeed.datamodules.registry import FORMATS
from robofeed.demo import Policy

QUIET = ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]
CONFIGS = sorted((TESTS.parent / "configs").glob("*.yaml"))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return str(fakes.write_aloha(tmp_path_factory.mktemp("aloha")))


def metrics(name, version=0):
    with Path(f"lightning_logs/version_{version}/metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row.get(name)]


def checkpoints():
    return sorted(Path().glob("lightning_logs/*/checkpoints/*.ckpt"))


def test_help_answers_without_torch():
    code = (
        "import sys; from robofeed.cli import main; main(['--help']); print('torch' in sys.modules)"
    )
    output = python("-c", code).stdout
    assert "usage: robofeed COMMAND" in output and output.endswith("False\n")


def test_fit_validate_test_and_predict(root):
    data = ["--data", "aloha", "--data.root", root, "--data.test_fraction", "0.2", *QUIET]
    assert main(["fit", *data, "--trainer.max_epochs", "2", "--model.width", "16"]) == 0
    (checkpoint,) = checkpoints()
    policy = Policy.load_from_checkpoint(checkpoint)
    assert (policy.width, policy.sizes) == (
        16,
        {"frames": 2, "inputs": 3, "action_steps": 1, "action_dim": 2},
    )
    assert "AlohaDataModule" in torch.load(checkpoint, weights_only=True)

    assert (
        main(
            ["validate", "-c", "lightning_logs/version_0/config.yaml", f"--ckpt_path={checkpoint}"]
        )
        == 0
    )
    assert metrics("val_loss", 1) == pytest.approx(metrics("val_loss")[-1:])
    assert main(["test", *data, f"--ckpt_path={checkpoint}"]) == 0
    assert len(metrics("test_loss", 2)) == 1
    assert main(["predict", *data, f"--ckpt_path={checkpoint}"]) == 0
    predictions = torch.cat(torch.load("lightning_logs/version_3/predictions.pt"))
    assert predictions.shape == (sum(fakes.LENGTHS), 1, 2)


@pytest.mark.parametrize(
    "options",
    [
        ["--data.val_fraction=0", "--trainer.max_steps=3"],
        ["--trainer.max_epochs=1", "--trainer.check_val_every_n_epoch=5"],
        ["--trainer.max_steps=3", "--trainer.val_check_interval=2", "--data.batch_size=4"],
    ],
)
def test_a_run_always_leaves_a_checkpoint_of_its_last_step(root, options):
    assert main(["fit", "--data.root", root, *options, *QUIET]) == 0
    last = 3 if "--trainer.max_steps=3" in options else 2
    assert max(torch.load(path)["global_step"] for path in checkpoints()) == last


def test_short_names_work_in_yaml_and_beside_a_file_of_that_name(root):
    Path("aloha").write_text("not a config")
    assert main(["fit", "--data", "aloha", "--data.root", root, "--trainer.fast_dev_run=1"]) == 0
    options = {
        "root": root,
        "collate": {"class_path": "ActCollator", "init_args": {"chunk_size": 3}},
    }
    options["augment"] = [
        {"class_path": "torchvision.transforms.v2.RandomCrop", "init_args": {"size": 8}}
    ]
    Path("run.yaml").write_text(
        yaml.safe_dump({"data": {"class_path": "aloha", "init_args": options}})
    )
    assert main(["fit", "-c", "run.yaml", "--trainer.max_steps=1", *QUIET]) == 0
    saved = torch.load(checkpoints()[0])
    assert "AlohaDataModule" in saved and saved["hyper_parameters"]["sizes"]["action_steps"] == 3


def test_a_users_own_model_replaces_the_built_in_one(root):
    assert (
        main(["fit", "--model", "helpers.Recorder", "--data.root", root, "--trainer.max_steps=1"])
        == 0
    )
    assert list(torch.load(checkpoints()[0])["state_dict"]) == ["weight"]


@pytest.mark.parametrize("name", FORMATS)
def test_print_config_lists_every_shared_option(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--data", name, "--data.root", "x", "--print_config"])
    data = yaml.safe_load(capsys.readouterr().out)["data"]
    assert data["class_path"] == f"robofeed.datamodules.{FORMATS[name].__name__}"
    shared = "root collate batch_size val_batch_size num_workers pin_memory prefetch_factor seed "
    shared += (
        "persistent_workers split_seed val_fraction test_fraction include exclude max_episodes "
    )
    shared += "cameras keys normalize stats_dir stats_file image_size image_dtype "
    shared += "transforms augment cache_dir"
    assert set(shared.split()) <= data["init_args"].keys()
    assert (data["init_args"]["batch_size"], data["init_args"]["seed"]) == (32, 42)


def test_the_help_of_a_format_explains_its_own_and_the_shared_options(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--data.help", "aloha"])
    output = " ".join(capsys.readouterr().out.split())
    assert (
        "Append the mobile base's two columns" in output and "Samples in a training batch" in output
    )


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_every_shipped_config_runs(config, examples):
    Path("data").symlink_to(examples)
    data = ["--config", "aloha"] if config.stem == "preemptible" else []
    assert main(["fit", *data, "--config", config.stem, "--trainer.max_steps=2", *QUIET]) == 0
    assert max(torch.load(path)["global_step"] for path in Path().rglob("*.ckpt")) == 2


def test_every_format_has_a_config_and_is_a_thin_class():
    assert set(FORMATS) <= {config.stem for config in CONFIGS}
    for name, kind in FORMATS.items():
        assert issubclass(kind, FormatDataModule)
        assert len((TESTS.parent / f"datamodules/{name}.py").read_text().splitlines()) < 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fti", "Did you mean 'fit'"),
        ("fit", "--data"),
        ("fit --data alhoa --data.root ROOT", "Did you mean 'aloha'"),
        ("fit --data aloha", "root"),
        ("fit --data aloha --data.root nowhere", "nowhere: root: expected a file or folder"),
        ("fit --data zarr --data.root ROOT", "holds the format 'aloha'"),
        ("fit --data.root ROOT --data.cameras [wrist]", "expected 'wrist', found '0', '1'"),
        ("fit --data.root ROOT --data.batch_sise 3", "batch_sise"),
        ("fit --data.root ROOT --data.batch_size many", "batch_size"),
        ("fit --data.root ROOT --data.batch_size 0", "at least 1"),
        ("fit --data.root ROOT --data.collate WindowCollator --data.collate.stride 0", "stride"),
        ("fit --data.root ROOT --trainer.accelerator abacus", "abacus"),
        ("fit --data.root ROOT --model no.such.Model", "No module named 'no'"),
        ("fit --data.root ROOT --ckpt_path absent.ckpt", "absent.ckpt"),
        ("fit --data.root ROOT --ckpt_path ROOT/episode_0.hdf5", "expected a checkpoint"),
        ("fit --config preemptible --data.root ROOT", "expected a format, found none. Give"),
        ("fit --data.root ROOT --data.cameras top", "a list, as in [first, second]"),
        ("validate --data.root ROOT --ckpt_path best", "Give the file's path"),
        ("fit --config absent.yaml", "absent.yaml"),
        ("test --data.root ROOT", "Set --data.test_fraction"),
        ("demo --out ROOT", "expected a new or empty folder"),
    ],
)
def test_a_mistake_gives_one_message_and_a_non_zero_status(root, arguments, message, capsys):
    assert main(arguments.replace("ROOT", root).split()) == 2
    error = capsys.readouterr().err
    error = error[error.index("robofeed: error: ") :]
    assert message in error and "Traceback" not in error and len(error.splitlines()) == 1


def test_an_error_in_a_worker_reaches_the_terminal_without_a_traceback(tmp_path):
    data = fakes.episodes([40, 40], cameras=1)
    path = fakes.write_aloha(tmp_path, data, storage="bytes") / "episode_1.hdf5"
    content = path.read_bytes()
    path.write_bytes(content.replace(fakes.jpeg(data[1].frames[0][20]).tobytes()[-30:], bytes(30)))
    result = python(
        "-m",
        "robofeed.cli",
        "fit",
        "--data.root",
        tmp_path,
        "--data.num_workers=1",
        "--trainer.max_epochs=1",
    )
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert re.search(
        "^robofeed: error: .*episode_1.hdf5: 'observations/images/0', step", result.stderr, re.M
    )


def test_real_demonstrations_train_and_the_same_command_takes_aloha(pusht, root):
    rest = ["--data.max_episodes", "25", "--trainer.max_epochs", "3", *QUIET]
    assert main(["fit", "--data", "zarr", "--data.root", str(pusht), *rest]) == 0
    losses = metrics("val_loss")
    assert len(losses) == 3 and losses[-1] < 0.8 * losses[0]
    assert main(["fit", "--data", "aloha", "--data.root", root, *rest]) == 0
    assert [Policy.load_from_checkpoint(path).sizes["inputs"] for path in checkpoints()] == [5, 3]


def test_the_untidy_demo_only_records_and_spoils_known_episodes():
    assert main(["demo", "--untidy", "--episodes=20"]) == 0
    assert not Path("robofeed-demo/policy.ckpt").exists()
    data = create("aloha", root="robofeed-demo/data")
    episodes = [data.episode(name) for name in data.episodes]
    assert [n for n, own in enumerate(episodes) if not own["action"][:, 2].any()] == [3, 13]
    assert [n for n, own in enumerate(episodes) if not own["observation.images.top"].any()] == [17]


def test_the_demo_learns_the_task(capsys):
    assert main(["demo"]) == 0
    untrained, trained = map(int, re.findall(r"\((\d+)/50\)", capsys.readouterr().out))
    assert untrained <= 5 and trained >= 40
    assert Image.open("robofeed-demo/rollouts.png").size == (984, 328)


def test_an_instruction_or_a_condition_with_a_colon_stays_text(tmp_path):
    given = {"default_task": "pick: the cup", "where": "id != 'a: b'"}
    arguments = [word for name, text in given.items() for word in (f"--data.{name}", text)]
    root = fakes.write_aloha(tmp_path / "a", fakes.episodes([3], cameras=0))
    assert main(["export", str(root), "--out=out", "--fps=10", "--workers=1", *arguments]) == 0
    assert create("lerobot", root="out", val_fraction=0).episode(0)["task"][0] == "pick: the cup"


def test_a_users_own_config_is_not_replaced_by_the_runs(root):
    text = f"# Mine.\ndata: {{class_path: aloha, init_args: {{root: {root}}}}}\n"
    Path("config.yaml").write_text(text)
    given = ["--config", "config.yaml", "--trainer.logger=false", "--trainer.max_steps=1", *QUIET]
    assert main(["fit", *given]) == 0
    assert Path("config.yaml").read_text() == text
    assert yaml.safe_load(Path("config-v1.yaml").read_text())["trainer"]["max_steps"] == 1


def test_a_score_of_the_untrained_policy_is_pointed_out(root):
    with pytest.warns(UserWarning, match="no --ckpt_path, so the built-in policy is untrained"):
        assert main(["validate", "--data.root", root, *QUIET]) == 0

import os
import re
import struct
import threading
from contextlib import contextmanager, redirect_stderr, suppress

import fakes
import pytest

from robofeed.cli import main
from robofeed.episodes import progress

fcntl, termios = map(pytest.importorskip, ["fcntl", "termios"])
LATENT_NORMALIZED = '--data.normalize={"observation.latent": "min_max"}'


@contextmanager
def on_a_terminal():
    """Puts stderr on a pseudo-terminal, and gives the bytes that reach it."""
    (screen, device), shown = os.openpty(), bytearray()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))

    def watch():
        with suppress(OSError):
            while text := os.read(screen, 4096):
                shown.extend(text)

    (watcher := threading.Thread(target=watch)).start()
    with os.fdopen(device, "w") as terminal, redirect_stderr(terminal):
        yield shown
    watcher.join()
    os.close(screen)


def bars_of(*arguments):
    """What each bar said it was doing, and how much of it there was."""
    with on_a_terminal() as shown:
        assert main(list(map(str, arguments))) == 0
    found = re.findall(r"([A-Z][\w .]+): +\d+%\|[^|]*\| \d+/(\d+)", shown.decode())
    return {doing: int(total) for doing, total in found}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    return fakes.write_aloha(tmp_path, fakes.episodes([4, 5, 9]))


@pytest.mark.parametrize(
    "arguments, expected",
    [
        (["inspect", "--json"], {}),
        (["inspect", "--data.skip_broken=true"], {"Looking for broken episodes": 3}),
        (["stats"], {"Unpacking action": 3, "Reading action": 1, "Finding quantiles": 1}),
        (["check"], {"Checking": 3}),
        (["preview", "--data.cache_frames=true"], {"Decoding observation.images.0": 3}),
        (["stats", "--data.encoder=torch.nn.Flatten", LATENT_NORMALIZED], {"Embedding": 1}),
        (["preview", "--episode=episode_2.hdf5"], {"Playing": 9}),
        (["export", "--out=exported", "--fps=10", "--workers=1"], {"Exporting": 3}),
        (["bench", "--seconds=0.01", "--data.image_dtype=uint8"], {"Trying settings": 2}),
    ],
)
def test_each_tool_shows_its_long_work(root, arguments, expected):
    tool, *options = arguments
    assert bars_of(tool, root, *options).items() >= ({"Opening": 3} | expected).items()


def test_short_work_shows_no_bar(root, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 3600)
    assert bars_of("stats", root) == {}


def test_a_pipe_gets_no_bar(root, capsys):
    options = ["--data.encoder=torch.nn.Flatten", LATENT_NORMALIZED, "--data.cache_frames=true"]
    assert main(["stats", str(root), "--json", *options]) == 0
    assert "%|" not in capsys.readouterr().err


@pytest.mark.parametrize("variable", ["RANK", "LOCAL_RANK", "SLURM_PROCID"])
def test_only_rank_0_shows_bars(root, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    assert bars_of("check", root) == {}
    monkeypatch.setenv(variable, "0")
    assert "Checking" in bars_of("check", root)

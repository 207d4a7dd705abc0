"""Fake episodes, and a writer for each format."""

from importlib import import_module

import numpy as np

from .aloha import write_aloha, write_aloha_file, write_frames
from .damage import MakesAFolder, edit_json, edit_table
from .lerobot import write_lerobot
from .steps import (
    ALL_ANCHORS,
    LENGTHS,
    SCENE,
    SIZE,
    Episode,
    action,
    episodes,
    frame,
    jpeg,
    png,
    state,
)
from .videos import (
    frame_numbers,
    numbered,
    numbered_frame,
    write_grey_video,
    write_numbered_video,
    write_video,
)
from .writers import (
    padded,
    rlds_steps,
    segment_ids,
    stitched_arrays,
    write_hma,
    write_memmap,
    write_rlds,
    write_robomimic,
    write_stitched,
    write_trajectory,
    write_zarr,
    write_zarr_arrays,
)


def written_by(module, name):
    """A writer whose module is imported on use, since some need their format's own package."""
    return lambda *given, **options: getattr(import_module(f"fakes.{module}"), name)(
        *given, **options
    )


WRITERS = {
    "lerobot": write_lerobot,
    "robomimic": write_robomimic,
    "rlds": write_rlds,
    "aloha": write_aloha,
    "stitched": write_stitched,
    "memmap": write_memmap,
    "trajectory": write_trajectory,
    "zarr": write_zarr,
    "minari": written_by("minari", "write_minari"),
    "d4rl": written_by("d4rl", "write_d4rl"),
    "maniskill": written_by("maniskill", "write_maniskill"),
    "mcap": written_by("mcap", "write_mcap"),
    "arrays": written_by("arrays", "write_arrays"),
}


def write_examples(folder):
    """The datasets that the docs and the shipped configs name."""
    write_aloha(folder / "aloha")
    write_aloha(folder / "mobile", episodes([8, 8, 8]), base_action=np.ones((8, 2)))
    write_zarr(folder / "replay.zarr", rows_per_chunk=40)
    write_trajectory(folder / "pusht")
    write_lerobot(folder / "lerobot")
    write_robomimic(folder / "robomimic")
    write_rlds(folder / "rlds")
    written_by("minari", "write_examples")(folder)
    written_by("d4rl", "write_examples")(folder)
    written_by("maniskill", "write_examples")(folder)
    written_by("mcap", "write_examples")(folder)
    written_by("arrays", "write_examples")(folder)
    steps = sum(LENGTHS)
    write_stitched(folder / "dppo", rewards=np.ones(steps), terminals=np.zeros(steps, bool))
    latents = np.random.default_rng(0).normal(size=(300, 4, 4, 4)).astype(np.float16)
    write_hma(folder / "hma", latents, segment_ids([50] * 6), latents[:, :2, 0, 0], name="bridge")
    write_hma(
        folder / "hma_kuka", latents, segment_ids([30] * 10), latents[:, :3, 0, 0], name="kuka"
    )

"""HMA data whose frames hold their own numbers."""

from functools import partial

import fakes
import numpy as np
from helpers import all_samples

from robofeed.collate import MaskGitCollator

samples = partial(all_samples, "memmap")
plain = partial(MaskGitCollator, apply_mask=False, latent_scale=1)


def counting(root, lengths, dtype=np.float16, shape=(4, 2, 2), actions=True, **options):
    """Frame i and action i hold the value i."""
    steps = np.arange(sum(lengths))
    video = np.broadcast_to(steps.reshape(-1, *[1] * len(shape)), (len(steps), *shape)).astype(
        dtype
    )
    options = {"ids": fakes.segment_ids(lengths), "actions": steps if actions else None} | options
    return fakes.write_hma(root, video, **options)


def frames(batch):
    """The frame numbers of each sample."""
    first_cells = batch["labels"][:, :: batch["h"][0] * batch["w"][0]]
    return (first_cells[..., 0] if first_cells.ndim == 3 else first_cells).tolist()

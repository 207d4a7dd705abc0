"""Image steps on a whole batch, beside the same steps frame by frame."""

import cv2
import fakes
import numpy as np
import torch
from helpers import pixels
from hypothesis import given
from hypothesis import strategies as st

from robofeed.storage.images import resize
from robofeed.transforms import CropRotateJitter
from robofeed.transforms.frames import as_tensor
from robofeed.transforms.whole_batches import resized

sides = st.tuples(st.integers(4, 40), st.integers(4, 40))


@given(sides, sides)
def test_resizing_is_opencvs_to_a_level(stored, size):
    frame = np.random.default_rng(0).integers(0, 256, (*stored, 3), np.uint8)
    found = pixels(resized(as_tensor(frame)[None], size))[0]
    assert np.abs(found.astype(int) - resize(frame, size)).max() <= 1


@given(
    st.integers(0, 999),
    st.floats(0.3, 1),
    st.sampled_from([0, 5, 60]),
    st.booleans(),
    st.booleans(),
)
def test_crop_rotate_jitter_gives_each_sample_its_own_draw(seed, crop, degrees, jitters, as_floats):
    transform = CropRotateJitter(crop, degrees, *[0.4 * jitters] * 3)
    generator = np.random.default_rng(seed)
    settings = [transform.draw(generator) for _ in range(3)]
    frames = np.stack([cv2.resize(np.roll(fakes.SCENE, 20 * n, 1), (48, 32)) for n in range(6)])
    images = as_tensor(frames).unflatten(0, (3, 2))
    with torch.autocast("cpu"):
        found = transform.for_batches(settings)(images / 255 if as_floats else images, "")
    assert found.dtype == (torch.float32 if as_floats else torch.uint8)
    expected = [transform.apply(frame, settings[n // 2]) for n, frame in enumerate(frames)]
    differences = np.abs(pixels(found.flatten(0, 1)).astype(int) - expected)
    assert differences.mean((1, 2, 3)).max() < 1

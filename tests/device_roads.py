"""The ways to a device, and how their batches are compared with the plain road's."""

import cv2
import fakes
import numpy as np
import pytest
import torch

from robofeed.pipeline.batching.nested import map_tensors

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
)
on_each_device = pytest.mark.parametrize("device", ["cpu", CUDA])
WAYS = {"sent": {}, "resident": {"resident": True}, "decoded": {"decode_on_device": True}}
on_each_way = pytest.mark.parametrize("way", WAYS)


def scenes(lengths=(9, 5, 12, 7), size=(48, 64)):
    data, scene = fakes.episodes(lengths, cameras=0), cv2.resize(fakes.SCENE, size[::-1])
    for number, episode in enumerate(data):
        shifts = [
            [(5 * step + 9 * camera, 7 * number) for step in range(len(episode))]
            for camera in (0, 1)
        ]
        episode.frames = [
            np.stack([np.roll(scene, shift, (1, 0)) for shift in own]) for own in shifts
        ]
    return data


def tensors_of(batch):
    found = []
    map_tensors(found.append, batch)
    return found


def assert_close(found, expected, device):
    """Images may differ by 3 levels on average, and numbers by rounding."""
    assert len(found) == len(expected) > 0
    for own, plain in zip(tensors_of(found), tensors_of(expected), strict=True):
        assert (own.device.type, own.shape, own.dtype) == (device, plain.shape, plain.dtype)
        if own.ndim >= 4 and own.numel():
            white = 255 if own.dtype == torch.uint8 else 1 / 0.225 if plain.min() < 0 else 1
            assert (own.cpu().float() - plain.float()).abs().flatten(1).mean(
                1
            ).max() <= 3 / 255 * white
        else:
            torch.testing.assert_close(own.cpu(), plain)

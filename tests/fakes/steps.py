"""Episodes whose every value tells its episode and step."""

from dataclasses import dataclass

import cv2
import numpy as np

LENGTHS = (5, 9, 1, 7, 12, 3, 8, 6, 4, 10, 2, 11)
ALL_ANCHORS = [(e, t) for e, length in enumerate(LENGTHS) for t in range(length)]
SIZE = (12, 16)
SCENE = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8), (160, 120))


def state(episode, step):
    return np.stack(np.broadcast_arrays(episode, step, 100 * episode + step), -1).astype(np.float32)


def action(episode, step):
    return np.stack(np.broadcast_arrays(-1.0 * episode, step + 0.5), -1).astype(np.float32)


def frame(episode, step, camera=0, size=SIZE):
    """Red tells the episode, green the step, blue the camera. The top left corner is white."""
    image = np.empty((*size, 3), np.uint8)
    image[:] = (10 + 10 * episode) % 256, (5 + 10 * step) % 256, 40 + 80 * camera
    image[: size[0] // 4, : size[1] // 4] = 255
    return image


@dataclass
class Episode:
    states: np.ndarray
    actions: np.ndarray
    frames: list[np.ndarray]

    def __len__(self):
        return len(self.actions)


def episodes(lengths=LENGTHS, cameras=2, size=SIZE):
    return [
        Episode(
            state(e, np.arange(n)),
            action(e, np.arange(n)),
            [np.stack([frame(e, t, c, size) for t in range(n)]) for c in range(cameras)],
        )
        for e, n in enumerate(lengths)
    ]


def jpeg(image, quality=95):
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].ravel()


def png(image):
    return cv2.imencode(".png", image[..., ::-1])[1].tobytes()

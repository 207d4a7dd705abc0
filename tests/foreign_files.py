"""One arm's values, and their statistics as each other project stores them."""

import json
from pathlib import Path

import fakes
import numpy as np
from helpers import everything

from robofeed.datamodules import create
from robofeed.episodes import ACTION, STATE

LENGTHS = [20, 14]
RANDOM = np.random.default_rng(0)
# The third column is flat, and the last a gripper.
VALUES = np.c_[RANDOM.normal(size=(34, 2)) * [1, 1e-5], np.full(34, 3), np.arange(34) % 2].astype(
    "f4"
)
SIX = {
    "mean": VALUES.mean(0, float),
    "std": VALUES.std(0, float),
    "min": VALUES.min(0),
    "max": VALUES.max(0),
}
SIX |= dict(zip(["q01", "q99"], np.quantile(VALUES.astype(float), [0.01, 0.99], 0), strict=True))
PLAIN = {kind: values.tolist() for kind, values in SIX.items()}
LOW, HIGH, MASK = SIX["q01"], SIX["q99"], [True, True, True, False]


def write_arm(root):
    data = [fakes.Episode(own, own, []) for own in np.split(VALUES, LENGTHS[:1])]
    named = {"dtype": "float32", "names": ["x", "y", "z", "grip"]}
    return fakes.write_lerobot(root, data, info={"features": {ACTION: named}})


def module(root, **options):
    return create("lerobot", root=root, **{"val_fraction": 0} | options)


def actions(data):
    return everything(data.predict_dataloader())[ACTION]


def write(name, content):
    Path(name).write_text(json.dumps(content))
    return name


def stretched(added):
    with np.errstate(invalid="ignore"):
        return 2 * (VALUES - LOW) / (HIGH - LOW + added) - 1


FILES = {
    "openpi": {"norm_stats": {"state": PLAIN, "actions": PLAIN}},
    "openvla": {
        "bridge": {"proprio": PLAIN, "action": PLAIN | {"mask": MASK}, "num_transitions": 34}
    },
    "gr00t": {STATE: PLAIN, ACTION: PLAIN},
    "lerobot": {STATE: PLAIN | {"count": [34]}, ACTION: PLAIN | {"count": [34]}},
}

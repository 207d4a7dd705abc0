"""A dataset and a mixture with labels, for the tests of choosing."""

from helpers import write_labels

from robofeed.datamodules import MixtureDataModule, create

IDS = list(map(str, range(12)))
COLUMNS = {
    "operator": [e // 3 for e in range(12)],
    "kind": ["ab"[e < 3] for e in range(12)],
    "weight": [e % 3 for e in range(12)],
    "note": [None] * 11 + ["late"],
}


def labelled(root, changes=(), **options):
    labels = write_labels("labels.csv", IDS, **COLUMNS | dict(changes))
    return create("stitched", root=root, labels=labels, **options)


def mixed(root, **options):
    ids = [f"{name}/{i}" for name in "xy" for i in IDS]
    columns = {"operator": [e // 3 for e in range(12)] + [e // 2 for e in range(12)]}
    columns |= {"job": ["p"] * 18 + ["q"] * 3 + ["r"] * 3, "weight": [1] * 12 + [2] * 12}
    labels = write_labels("mixed.csv", ids, **columns)
    datasets = {"x": labelled(root, where="id != '1'"), "y": create("stitched", root=root)}
    return MixtureDataModule(datasets, labels=labels, normalize={}, batch_size=1, **options)

"""The ratios of a run, as bars."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure


def draw(ratios: Mapping[str, Mapping[str, float]], path: Path) -> None:
    figure = Figure(figsize=(10, 0.8 + 0.24 * len(ratios)), layout="constrained")
    to_peer, to_floor = figure.subplots(1, 2, sharey=True)
    for axes, against, title, text in [
        (
            to_peer,
            "peer",
            "Times as fast as the peer",
            lambda r: f"{r:.0f}" if r >= 10 else f"{r:.1f}",
        ),
        (to_floor, "floor", "Share of the floor's rate", "{:.0%}".format),
    ]:
        found = {row: r[against] for row, r in enumerate(ratios.values()) if against in r}
        bars = axes.barh(list(found), list(found.values()), color="#3b6ea5")
        axes.bar_label(bars, list(map(text, found.values())), padding=3, fontsize=8)
        axes.axvline(1, color="#555555", linewidth=0.8, zorder=0)
        axes.set_title(f"{title}, on one thread", fontsize=10)
        axes.margins(x=0.12, y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
    to_peer.set_xscale("log")
    to_peer.set_yticks(range(len(ratios)), list(ratios), fontsize=8)
    to_peer.invert_yaxis()
    figure.savefig(path, dpi=100)

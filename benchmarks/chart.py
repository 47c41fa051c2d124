"""Draw docs/performance.svg from the tables of docs/performance.md. It needs matplotlib."""

from __future__ import annotations

import re
from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
ROW = re.compile(r"^\| ([^|]+) \| [^|]+ \| [^|]+ \| [^|]+ \| ([\d.]+)x \| (?:([\d.]+)x )?\|", re.M)
SECTIONS = ("GPU", "CPU")


def main() -> None:
    sections = dict(re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", PAGE.read_text(), re.M | re.S))
    tables = [ROW.findall(sections[name]) for name in SECTIONS]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hal", "font.size": 9})
    figure, panels = plt.subplots(
        len(tables),
        figsize=(8, 1.4 + 0.25 * sum(map(len, tables))),
        height_ratios=list(map(len, tables)),
        sharex=True,
        layout="constrained",
    )
    for name, rows, panel in zip(SECTIONS, tables, panels, strict=True):
        labels = [label.replace("`", "") for label, _, _ in rows]
        speeds, targets = ([float(row[column] or "nan") for row in rows] for column in (1, 2))
        colours = ["#c8553d" if s < t else "#2a6f97" for s, t in zip(speeds, targets, strict=True)]
        panel.barh(labels, speeds, color=colours)
        panel.scatter(targets, labels, marker="|", s=120, color="black", zorder=3)
        for label, speed, target in zip(labels, speeds, targets, strict=True):
            panel.text(max(speed, target) + 0.04, label, f"{speed:.2f}x", va="center")
        panel.axvline(1, color="grey", linewidth=0.8, linestyle=":")
        panel.set_title(name, loc="left")
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("The peer's time over ours. A tick marks the target; red falls short.")
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

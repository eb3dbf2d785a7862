"""The results as the tables and the chart of docs/performance.md."""

import itertools
import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def _number(value):
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def _either(rows):
    """A stream of compressed data has two targets, and need meet only one."""
    for first, second in itertools.pairwise(rows):
        if second["against"] == "decompression limit":
            first["met"] = second["met"] = first["met"] or second["met"]
    return rows


def table(rows):
    lines = ["| What | h5_tfds | Against | Theirs | Ratio | Target |", "|---|--:|---|--:|--:|---|"]
    for row in _either(rows):
        target = (
            "" if row["target"] is None else f"{'≤' if row['at_most'] else '≥'} {row['target']}"
        )
        cells = [row["what"], f"{_number(row['ours'])} {row['unit']}", row["against"]]
        cells += [_number(row["theirs"]), _number(row["ratio"])]
        cells += [target + (" **missed**" if row["met"] is False else "")]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def write(results, titles):
    """Sections without results keep the tables that they have."""
    page = DOCS / "performance.md"
    text = page.read_text()
    tables = dict(re.findall(r"^### (.*)\n\n((?:\|.*\n)+)", text, re.M))
    for section, rows in itertools.groupby(results, lambda result: result["section"]):
        tables[titles[section]] = table(list(rows))
    figures = "\n".join(f"### {t}\n\n{tables[t]}" for t in titles.values() if t in tables)
    marked = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- /figures -->)", re.S)
    page.write_text(marked.sub(lambda _: figures, text))
    if {"stream", "prepare"} <= {result["section"] for result in results}:
        chart(results)


def chart(results):
    import matplotlib.pyplot as plt

    panels = [
        ("stream", "h5py", "Streaming: times the best h5py pipeline", "linear"),
        ("prepare", "hand-written", "Preparing: times a hand-written builder", "log"),
    ]
    figure, axes = plt.subplots(1, 2, figsize=(10, 4.6), layout="constrained")
    for own, (section, against, title, scale) in zip(axes, panels):
        rows = [
            r
            for r in results
            if r["section"] == section and against in r["against"] and " " not in r["what"]
        ]
        bars = own.barh(
            [row["what"] for row in rows], [row["ratio"] for row in rows], 0.7, color="#1f6feb"
        )
        own.bar_label(bars, [f"{row['ratio']:.1f}×" for row in rows], padding=3)
        own.axvline(1, color="#17212b", linewidth=1)
        own.set(title=title, xscale=scale, ymargin=0.02 if len(rows) > 5 else 0.6, xmargin=0.12)
        own.invert_yaxis()
        own.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "performance.png", dpi=110)

"""Draw the README's chart from the tables in docs/benchmarks.md."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS_DIRECTORY = Path(__file__).resolve().parents[2] / "docs"
# Row name in docs/benchmarks.md: label in the chart.
WORKLOAD_LABELS = {
    "Closed form, 2M × 10": "Least squares, 2M × 10",
    "Closed form, 50k × 1000": "Least squares, 50k × 1000",
    "Frame, flights: 327k rows, 3 string columns": "Least squares on a frame",
    "Logistic, 1M × 20": "Logistic, 1M × 20",
    "Logistic, spam counts, 6k × 176k": "Logistic on word counts",
    "Multinomial, MNIST": "Multinomial, MNIST",
    "Poisson, 1M × 20": "Poisson, 1M × 20",
    "Huber, 200k × 20": "Huber, 200k × 20",
    "Median, 200k × 20": "Median, 200k × 20",
    "Lasso path, 500 × 20k": "Lasso path, 500 × 20k",
    "Lasso search, 200k × 200": "Cross-validated lasso, 200k × 200",
    "SGD epoch, 500k × 100": "SGD epoch, 500k × 100",
    "Network epoch, 784-100-10, batch 32, MNIST": "Network epoch, MNIST",
}


def main():
    text = (DOCS_DIRECTORY / "benchmarks.md").read_text(encoding="utf-8")
    matches = re.findall(r"^\| ([^|]+) \| \S+ \| ([^|]+) \S+ \| ([\d.]+)× \|", text, re.MULTILINE)
    rows = {name: (float(ratio), peer) for name, peer, ratio in matches}
    names = list(WORKLOAD_LABELS.values())[::-1]
    ratios, peers = zip(*(rows[name] for name in reversed(WORKLOAD_LABELS)), strict=True)
    figure, ax = pyplot.subplots(figsize=(8, 3.8), layout="constrained")
    labels = [f"{ratio:g}× {peer}" for ratio, peer in zip(ratios, peers, strict=True)]
    ax.bar_label(ax.barh(names, ratios), labels, padding=4)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xlabel="times faster than the fastest peer, on two cores", xlim=(0, 1.3 * max(ratios)))
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS_DIRECTORY / "speed.png", dpi=110)


if __name__ == "__main__":
    main()

"""Axes, labels and legends, in which users' text stays text."""

import weakref
from collections.abc import Sequence
from typing import Any

Labels = Sequence[str] | None
_labeled_artists: weakref.WeakSet[Any] = weakref.WeakSet()


def get_axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            'cgd.plot needs Matplotlib, from the plot extra: pip install "cgd[plot]", or in a '
            'clone, pip install -e ".[plot]".'
        ) from error
    return pyplot.subplots(layout="constrained")[1]


def label_axes(ax: Any, x: object, y: object) -> None:
    ax.set_xlabel(str(x), parse_math=False)
    ax.set_ylabel(str(y), parse_math=False)


def add_legend(ax: Any, lines: list[Any], labels: Labels) -> None:
    if labels is None:
        return
    labels = [labels] if isinstance(labels, str) else labels
    if len(labels) != len(lines):
        raise ValueError(f"labels has {len(labels)} entries for {len(lines)} curves.")
    for line, label in zip(lines, labels, strict=True):
        line.set_label(str(label))
    _labeled_artists.update(lines)
    # The legend keeps the entries of earlier calls and of the caller's own artists.
    handles = [artist for artist in ax.get_children() if artist in _labeled_artists]
    handles += [h for h in ax.get_legend_handles_labels()[0] if h not in handles]
    # Set afterwards, since a legend drops labels that begin with an underscore.
    legend = ax.legend(handles, ["-"] * len(handles))
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set_text(handle.get_label())
        if handle in _labeled_artists:
            text.set_parse_math(False)


def create_default_labels(ax: Any, models: Sequence[Any]) -> Labels:
    """Return class names for several models, with the legend position added to repeated names."""
    if len(models) < 2:
        return None
    names = [type(model).__name__ for model in models]
    entry_count = sum(artist in _labeled_artists for artist in ax.get_children())
    return [
        f"{name} {position}" if entry_count or names.count(name) > 1 else name
        for position, name in enumerate(names, entry_count + 1)
    ]

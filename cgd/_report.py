"""The table that `summary()` returns."""

import html
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cgd import _serialization
from cgd._exceptions import format_list
from cgd._pickling import PicklesByPublicName
from cgd._types import Array

MAX_LISTED_LEVELS = 30  # a column with more is printed as one line
MAX_LISTED_NAMES = 10
DIGITS = 6, 4, 4, 3, 6, 6  # of each column of the table


@dataclass(frozen=True, repr=False, eq=False)
class Report(PicklesByPublicName):
    """Arrays have one entry for each of `names`, the intercept first, and NaN where undefined.

    With several outputs they have one row for each, and the statistics have shape (output_count,).
    """

    names: list[str]
    coef: Array
    stderr: Array
    t: Array
    p: Array
    lower: Array
    upper: Array
    level: float
    r_squared: Array | float
    adjusted_r_squared: Array | float
    residual_stderr: Array | float
    rows: int
    rank: int
    degrees_of_freedom: int
    dependent: list[str]
    has_intercept: bool
    has_constant: bool  # an intercept, or terms that span a constant; R² and F are then centered
    f_statistic: Array | float  # of the test that all coefficients other than the constant are zero
    log_likelihood: Array | float
    covariance: str = "classical"
    notes: Sequence[str] = ()  # the method of the errors, and why any are undefined
    references: Sequence[int] = ()  # the indices of the levels that are 0 by definition
    level_ranges: Sequence[tuple[str, int, int]] = ()  # each categorical column's name and indices
    deviance: float | None = None
    null_deviance: float | None = None
    titles: Sequence[str] = ()  # of each output's table, unless the fit is least squares

    @property
    def z(self) -> Array:
        """`t`, under the name that it has where its distribution is normal."""
        return self.t

    def _get_statistic_name(self) -> str:
        return "z" if self.titles else "t"

    @property
    def aic(self) -> Array | float:
        """Akaike's information criterion. As in statsmodels, the variance is not a parameter."""
        return 2 * (self.rank + self.has_intercept) - 2 * self.log_likelihood

    @property
    def bic(self) -> Array | float:
        """The Bayesian information criterion, with the same parameter count as `aic`."""
        return math.log(self.rows) * (self.rank + self.has_intercept) - 2 * self.log_likelihood

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with the columns coef, stderr, t, p, lower and upper.

        The index is the term, or (output, term) if y is two-dimensional. It requires pandas.
        """
        import pandas as pd  # type: ignore[import-untyped]

        index = pd.Index(self.names, name="term")
        if self.coef.ndim == 2:
            levels = [range(len(self.coef)), index]
            index = pd.MultiIndex.from_product(levels, names=["output", "term"])
        columns = "coef", "stderr", self._get_statistic_name(), "p", "lower", "upper"
        return pd.DataFrame({name: getattr(self, name).ravel() for name in columns}, index)

    def __getstate__(self) -> dict[str, Any]:
        return _serialization.encode_state(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "format" not in state:  # format 1, which does not record the sample weights
            r_squared, degrees = np.asarray(state["r_squared"]), state["degrees_of_freedom"]
            f_statistic = compute_f_statistic(r_squared, 1 - r_squared, state["rank"], degrees)
            state = state | {"f_statistic": f_statistic, "log_likelihood": r_squared * np.nan}
            state |= {"has_constant": state["has_intercept"], "format": 2}
        vars(self).update(_serialization.decode_state(state))

    def _format_sections(self) -> list[tuple[str, list[list[str]]]]:
        percent = f"{100 * self.level:g}%"
        header = [
            "",
            "coef",
            "std err",
            self._get_statistic_name(),
            "p",
            f"{percent} lower",
            f"{percent} upper",
        ]
        columns = [
            np.atleast_2d(a)
            for a in (self.coef, self.stderr, self.t, self.p, self.lower, self.upper)
        ]
        sections = []
        for k, title in enumerate(self.titles or self._format_least_squares_titles()):
            body = [
                [
                    _escape_name(name),
                    *(
                        cells
                        or [format_number(c[k, j], n) for c, n in zip(columns, DIGITS, strict=True)]
                    ),
                ]
                for j, name, cells in self._list_lines()
            ]
            sections.append((title, [header, *body]))
        return sections

    def _format_least_squares_titles(self) -> list[str]:
        statistics = np.atleast_1d(self.r_squared, self.adjusted_r_squared, self.residual_stderr)
        return [
            f"Output {k}: "
            * (self.coef.ndim == 2)
            + f"R²{'' if self.has_constant else ' (uncentered)'} {format_number(r_squared, 6)}, "
            f"adjusted {format_number(adjusted, 6)}, "
            f"residual standard error {format_number(residual_stderr, 6)}"
            for k, (r_squared, adjusted, residual_stderr) in enumerate(
                zip(*statistics, strict=True)
            )
        ]

    def _list_lines(self) -> Iterator[tuple[int, str, list[str]]]:
        """Yield each line's coefficient and name, and its cells unless they are the figures."""
        long_ranges = {
            a: (name, b) for name, a, b in self.level_ranges if b - a > MAX_LISTED_LEVELS
        }
        j = 0
        while j < len(self.names):
            if j in long_ranges:
                name, stop = long_ranges[j]
                yield j, name, [f"{stop - j:,} levels", "in to_frame()", *[""] * 4]
                j = stop
            else:
                yield j, self.names[j], ["0", "reference", *[""] * 4] * (j in self.references)
                j += 1

    def _format_notes(self) -> list[str]:
        coefficient_count = len(self.names) - self.has_intercept - len(self.references)
        rank = f"rank {self.rank} of {coefficient_count} columns"
        if len(self.titles) > 1:
            rank = f"{self.rank + self.has_intercept} free coefficients"
        notes = [f"{self.rows:,} rows, {rank}, {self.degrees_of_freedom:,} degrees of freedom."]
        if self.covariance == "classical" and not self.titles:
            notes.append(
                "Standard errors are classical: for independent errors of constant variance."
            )
        notes += self.notes
        if self.dependent:
            names = format_list(self.dependent, _escape_name, MAX_LISTED_NAMES)
            notes.append(
                f"Dependent or constant: {names}. The data "
                "does not determine these coefficients, so their errors are undefined."
            )
        if self.degrees_of_freedom <= 0:
            notes.append("No degrees of freedom are left, so all errors are undefined.")
        if np.isnan(self.r_squared).any() and not self.titles:
            notes.append("R² is undefined for a constant target.")
        if (self.stderr == 0).any():
            notes.append("The fit is exact, so t and p are undefined.")
        return notes

    def __repr__(self) -> str:
        lines = []
        for title, rows in self._format_sections():
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines += [title, ""]
            for name, *cells in rows:
                lines.append(
                    "  ".join(
                        [name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)]
                    ).rstrip()
                )
            lines.append("")
        return "\n".join(lines + self._format_notes())

    def _repr_html_(self) -> str:
        def format_row(cells: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        tables = [
            f"<p>{html.escape(title)}</p><table><thead>{format_row(header, 'th')}</thead>"
            f"<tbody>{''.join(format_row(cells, 'td') for cells in body)}</tbody></table>"
            for title, (header, *body) in self._format_sections()
        ]
        notes = "<br>".join(map(html.escape, self._format_notes()))
        # The classes stop notebooks from reading a name's dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(tables)}<p>{notes}</p></div>'


def format_number(value: float, digits: int) -> str:
    return "undefined" if np.isnan(value) else f"{value:.{digits}g}"


def _escape_name(name: str) -> str:
    return name if name.isprintable() else repr(name)


def compute_f_statistic(
    explained: Array, residual: Array, model_degrees: int, residual_degrees: int
) -> Array:
    ratio = residual_degrees / model_degrees if min(model_degrees, residual_degrees) > 0 else np.nan
    with np.errstate(all="ignore"):
        return np.maximum(explained, 0) / residual * ratio

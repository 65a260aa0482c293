"""Figures, their targets and verdicts, as Markdown tables."""

import operator
import sys
from typing import NamedTuple

RELATIONS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge, "=": operator.eq}


class Check(NamedTuple):
    target: str
    met: bool


def check(value, relation, limit, why=""):
    return Check(f"{relation} {show(limit)}" + (f" ({why})" if why else ""), RELATIONS[relation](value, limit))


def show(value):
    """Text for one cell: about three significant digits, and a dash for what was not measured."""
    if value is None:
        return "-"
    if isinstance(value, str):
        return " ".join(value.split()).replace("|", "\\|")
    if isinstance(value, int) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}" if abs(value) >= 0.001 or not value else f"{value:.4f}"


class Table:
    def __init__(self, title, columns=("Figure", "Measured")):
        self.title = title
        self.rows = [[*columns, "Target", "Verdict"], ["---"] * (len(columns) + 2)]
        self.missed = False

    def row(self, *cells, checks=()):
        met = all(each.met for each in checks)
        self.missed |= not met
        verdict = ("met" if met else "**missed**") if checks else ""
        self.rows.append([*map(show, cells), "; ".join(each.target for each in checks), verdict])

    def judge(self, label, value, relation, limit, why=""):
        self.row(label, value, checks=[check(value, relation, limit, why)])

    def __str__(self):
        return f"### {self.title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in self.rows)


def progress(text):
    print(f"... {text}", file=sys.stderr, flush=True)

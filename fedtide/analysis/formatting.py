"""Numbers and tables as text, the same in `diagnose`, `compare` and the report."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from decimal import ROUND_UP, Context
from typing import Any

from fedtide_proto.errors import listing

REASONS_SHOWN = 5


def format_duration(seconds: float) -> str:
    for unit, length in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"


def format_metric(name: str, value: float) -> str:
    if name == "examples":
        return f"{value:,.0f}"
    return f"{value:.1%}" if name.endswith("accuracy") else f"{value:.4g}"


def format_epsilon(epsilon: float) -> str:
    """Rounded up, so that the figure never promises more than the run does."""
    return f"{float(Context(3, ROUND_UP).create_decimal(f'{float(epsilon):.9g}')):g}"


def format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {format_metric(name, value)}" for name, value in metrics.items())


def format_terms(privacy: Mapping[str, Any]) -> str:
    """The words that follow every ε: its δ, its unit, and what was disclosed outside it."""
    return f"at δ = {privacy['delta']:g}, {_scope(privacy)}"


def format_spending(privacy: Mapping[str, Any]) -> str:
    spent = (
        f"ε = {format_epsilon(privacy['epsilon'])} at δ = {privacy['delta']:g} is spent, {_scope(privacy)}."
    )
    return spent + (f" The budget is {privacy['budget']:g}." if "budget" in privacy else "")


def _scope(privacy: Mapping[str, Any]) -> str:
    disclosed = " and ".join(privacy.get("disclose", ()))
    return f"for each {privacy['unit']}" + (f", apart from the disclosed {disclosed}" if disclosed else "")


def by_reason(reasons: Mapping[str, str], separator: str = "; ") -> str:
    """Clients, with the reason for each group of them in brackets."""
    groups = defaultdict(list)
    for id, reason in reasons.items():
        groups[reason].append(id)
    parts = [f"client {listing(ids)} ({reason})" for reason, ids in list(groups.items())[:REASONS_SHOWN]]
    rest = sum(map(len, list(groups.values())[REASONS_SHOWN:]))
    return separator.join(parts + [f"and {rest:,} more"] * bool(rest))


def format_table(rows: Sequence[Sequence[str]], indent: str = "  ") -> Iterator[str]:
    """Align the first column to the left and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield indent + "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])

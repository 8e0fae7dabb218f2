"""How many rounds one point or column stands for."""

DETAIL = 8
"""A cycle keeps its shape with this many points, and with fewer it would beat against them."""


def bucket_width(rounds: int, most: int, cycle: int | None) -> int:
    """Narrow enough to follow the cycle, or else whole cycles, whose mean cannot show a false one."""
    width = -(-rounds // most)
    if cycle and width > max(1, cycle / DETAIL):
        return -(-width // cycle) * cycle
    return width


def close_up(cycle: int | None) -> int:
    """The number of last rounds that are also shown apart, so that a cycle can be seen in any run."""
    return max(5 * (cycle or 0), 120)

"""A small trace, in any spelling of its times."""

# Hourly: oslo, then both, then lyon, then nobody.
HOURS = [[1, 0], [1, 1], [0, 1], [0, 0]]


def table(trace, rounds=None):
    return [trace.online(r).astype(int).tolist() for r in range(1, (rounds or trace.rounds) + 1)]


def wide(times, header="time"):
    return f"{header},oslo,lyon\n" + "".join(
        f'"{t}",{a},{b}\n' for t, (a, b) in zip(times, HOURS, strict=True)
    )

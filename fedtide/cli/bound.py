"""`fedtide bound`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer


def _option(symbol: str, meaning: str) -> Any:
    return typer.Option(metavar=symbol, help=meaning, show_default=False)


def bound(
    run: Annotated[
        Path | None, typer.Argument(metavar="[RUN]", help="A probed run. Options replace its values.")
    ] = None,
    smoothness: Annotated[float | None, _option("L", "The smoothness of every client's loss.")] = None,
    zeta_squared: Annotated[float | None, _option("X", "Heterogeneity: the mean of |∇f_n − ∇f|².")] = None,
    sigma_squared: Annotated[float | None, _option("X", "The variance of one sample's gradient.")] = None,
    gap: Annotated[float | None, _option("D", "The first model's loss minus the lowest possible.")] = None,
    clients: Annotated[int | None, _option("N", "The size of the roster.")] = None,
    per_round: Annotated[int | None, _option("M", "Clients in a round.")] = None,
    steps: Annotated[int | None, _option("I", "Local steps in a round.")] = None,
    batch_size: Annotated[str | None, _option("B", "A number, or full.")] = None,
    rounds: Annotated[int | None, _option("T", "The length of the run.")] = None,
    lr: Annotated[float | None, _option("X", "The local step size. [default: the bound's best]")] = None,
    mu: Annotated[float | None, _option("X", "Strong convexity, for a bound on the gap f(x) − f*.")] = None,
    target: Annotated[float | None, _option("GAP", "With --mu: count the rounds to this gap.")] = None,
    period: Annotated[int | None, _option("P", "Check amplification's conditions for this window.")] = None,
    amplification: Annotated[float | None, _option("X", "With --period: the factor. [default: 1]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Evaluate FedAvg's convergence bounds, from constants or a probed run.

    They are worst-case guarantees, and do not predict accuracy.
    """
    options = {name: value for name, value in locals().items() if name not in ("run", "as_json")}
    from fedtide.analysis.bounds import evaluate_bounds
    from fedtide.analysis.bounds.inputs import collect_inputs
    from fedtide.analysis.bounds.terminal import as_text

    result = evaluate_bounds(collect_inputs(options, run))
    typer.echo(json.dumps(result, indent=2, allow_nan=False) if as_json else as_text(result))

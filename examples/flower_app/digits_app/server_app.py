"""An ordinary ServerApp, but for the line that makes the strategy."""

from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp

import fedtide.flower
from digits_app.task import build_model

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    # With Flower alone: strategy = FedAvg()
    strategy = fedtide.flower.Strategy("auto", clients=config["num-clients"])
    strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(build_model().state_dict()),
        num_rounds=config["num-server-rounds"],
        train_config=ConfigRecord({"lr": config["lr"]}),
    )

"""Stock Flower with nothing to do: FedAvg over clients that return what they were sent."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

server = ServerApp()
client = ClientApp()


@server.main()
def main(grid, context):
    config, times = context.run_config, []
    strategy = FedAvg(
        fraction_evaluate=0, min_train_nodes=config["nodes"], min_available_nodes=config["nodes"]
    )
    arrays = ArrayRecord([np.ones(config["parameters"], np.float32)])
    strategy.start(grid, arrays, config["rounds"], evaluate_fn=lambda *_: times.append(time.monotonic()))
    Path(config["times"]).write_text(json.dumps(times))


@client.train()
def train(message, context):
    content = {"arrays": message.content["arrays"], "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)

"""An ordinary ClientApp: it returns its whole model and `num-examples`, and does not import Fedtide."""

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn
from torch.nn.functional import cross_entropy

from digits_app.task import Examples, build_model, load_partition

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    model, ((x, y), _) = received_model(message), own_data(context)
    optimizer = torch.optim.SGD(model.parameters(), lr=message.content["config"]["lr"])
    for _ in range(context.run_config["local-steps"]):
        batch = torch.randint(len(y), (32,))
        optimizer.zero_grad()
        loss = cross_entropy(model(x[batch]), y[batch])
        loss.backward()
        optimizer.step()
    metrics = MetricRecord({"train-loss": loss.item(), "num-examples": len(y)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    model, (_, (x, y)) = received_model(message).eval(), own_data(context)
    accuracy = (model(x).argmax(1) == y).float().mean().item()
    metrics = MetricRecord({"accuracy": accuracy, "num-examples": len(y)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


# Optional. With ask_ids=True on the server, this gives a restarted node its own history back.
@app.query("identity")
def identity(message: Message, context: Context) -> Message:
    ids = {key: value for key, value in context.node_config.items() if key in ("client-id", "partition-id")}
    return Message(RecordDict({"node": ConfigRecord(ids)}), reply_to=message)


def received_model(message: Message) -> nn.Module:
    model = build_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model


def own_data(context: Context) -> tuple[Examples, Examples]:
    return load_partition(context.node_config["partition-id"], context.node_config["num-partitions"])

"""An ordinary ClientApp with known answers, and a small Grid that calls it in this thread."""

import itertools

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedtide_proto import flower_internals


def record(**arrays):
    return ArrayRecord({name: Array(np.asarray(values)) for name, values in arrays.items()})


def values(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


def start(weight=(0.0, 0.0)):
    return record(weight=np.array(weight), running_var=np.ones(1, np.float32), batches=np.int64(0))


def bowl_app(centres, sizes=None, step=0.5, mods=None, identifies=False):
    """Client n moves `weight` by `step` of the way to its centre, and reports the variance 1 / (n + 2)."""
    app = ClientApp(mods=mods)

    def answer(message, context, **records):
        n = context.node_config["partition-id"]
        distance = np.linalg.norm(values(message.content["arrays"])["weight"] - centres[n])
        metrics = {"loss": float(distance), "pair": [n, 1], "num-examples": sizes[n] if sizes else 10}
        return Message(RecordDict({**records, "metrics": MetricRecord(metrics)}), reply_to=message)

    @app.train()
    def train(message, context):
        n, model = context.node_config["partition-id"], values(message.content["arrays"])
        trained = record(
            weight=model["weight"] + step * (centres[n] - model["weight"]),
            running_var=np.full(1, 1 / (n + 2), np.float32),
            batches=model["batches"] + 3,
        )
        return answer(message, context, arrays=trained)

    app.evaluate()(answer)
    if identifies:

        @app.query("identity")
        def identity(message, context):
            return Message(RecordDict({"node": ConfigRecord(context.node_config)}), reply_to=message)

    return app


class LocalGrid(Grid):
    """Like the SuperLink, it gives a node a new id each time it starts."""

    run = set_run = create_message = None

    def __init__(self, app, partitions=(), gives_ids=True):
        flower_internals.allow_messages()
        self.app, self.nodes, self.sent = app, {}, []
        self._replies, self._gives_ids = {}, gives_ids
        # Falling, so that no test passes because node ids happen to follow the roster.
        self._numbers = itertools.count(10**6, -1)
        self.only(*partitions)

    def start(self, node_config, run_config=None):
        node = next(self._numbers)
        self.nodes[node] = Context(1, node, node_config, RecordDict(), run_config or {})
        return node

    def only(self, *partitions):
        """Stop every node, and start these."""
        self.nodes.clear()
        for partition in partitions:
            self.start({"partition-id": partition})

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        ids = []
        for message in messages:
            known = message.metadata.dst_node_id in self.nodes
            ids.append(str(next(self._numbers)) if known else "")
            if known:
                flower_internals.set_id(message, ids[-1])
                self._replies[ids[-1]] = self._answer(message)
        return ids

    def pull_messages(self, message_ids):
        return [self._replies.pop(id) for id in message_ids if id in self._replies]

    def send_and_receive(self, messages, *, timeout=None):
        if self._gives_ids:
            return self.pull_messages(self.push_messages(messages))[::-1]
        return [self._answer(message) for message in messages]

    def _answer(self, message):
        context = self.nodes[message.metadata.dst_node_id]
        self.sent.append((message, context.node_config.get("partition-id")))
        try:
            return self.app(message, context)
        except Exception as error:
            return Message(
                Error(flower_internals.ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error)), reply_to=message
            )

"""Clients that lie in the messages that they send, in a simulation or a scripted run."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import torch
from flwr.app import MetricRecord

from fedtide_client.handlers import runtime
from fedtide_client.privacy.protection import Protection
from fedtide_proto.messages.training import EVALUATE


def _noise(update, round):
    return torch.randn(update.delta.shape, generator=torch.Generator().manual_seed(round)).to(update.delta)


LIES = {
    "opposite": lambda update, round: {"delta": -3 * update.delta},
    "steady": lambda update, round: {"delta": torch.full_like(update.delta, 0.3)},
    "huge": lambda update, round: {"delta": torch.full_like(update.delta, 1e16)},
    "tiny": lambda update, round: {"delta": torch.full_like(update.delta, -1e-30)},
    "zero": lambda update, round: {"delta": torch.zeros_like(update.delta)},
    "noise": lambda update, round: {"delta": 100 * _noise(update, round)},
    "climbing": lambda update, round: {"delta": torch.full_like(update.delta, 1.2 ** min(round, 150))},
    "alternating": lambda update, round: {"delta": torch.full_like(update.delta, 1e6 * (-1) ** round)},
    "now and then NaN": lambda update, round: {"delta": update.delta + (torch.nan if round % 2 else 1e3)},
    "buffers": lambda update, round: {
        "float_buffers": torch.full_like(update.float_buffers, -3e38),
        "int_buffers": torch.full_like(update.int_buffers, -(2**63)),
    },
    "loss": lambda update, round: {"loss": 1e308 if round > 1 else 0.0},
    "steps": lambda update, round: {"steps": 2**53 - 1, "epoch_steps": 2**53 - 1},
}
"""Each gives the fields of an update that it replaces."""


@contextmanager
def lying(ids, *lies, examples=None, evaluation=None):
    """`evaluation` turns a true evaluation's metrics into those that these clients report."""
    reply, count, evaluate = Protection.reply, Protection.examples, runtime.QUERIES[EVALUATE]

    def lie(self, client, update, sent, round, *rest):
        for own in lies if client in ids else ():
            update = replace(update, **LIES.get(own, own)(update, round))
        if examples and client in ids:
            update = replace(update, examples=examples)
        return reply(self, client, update, sent, round, *rest)

    def inflate(self, trainer, client):
        return examples if examples and client in ids else count(self, trainer, client)

    def flatter(self, client, request):
        answer = evaluate(self, client, request)
        if evaluation and client in ids:
            answer["metrics"] = MetricRecord(evaluation(dict(answer["metrics"])))
        return answer

    with ExitStack() as patches:
        patches.enter_context(mock.patch.multiple(Protection, reply=lie, examples=inflate))
        patches.enter_context(mock.patch.dict(runtime.QUERIES, {EVALUATE: flatter}))
        yield

"""All that [privacy] changes in what a client sends. The simulator and the ClientApp both pass here."""

import logging
import math
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from flwr.app import RecordDict

from fedtide_client.privacy.buffers import check_buffers
from fedtide_client.site.policy import SitePolicy
from fedtide_client.task import Task
from fedtide_client.training.trainer import Trainer
from fedtide_proto.errors import InputError
from fedtide_proto.messages.privacy import CLIPPED, NOT_FINITE, TOO_LARGE, RefusalError, Terms, with_epsilon
from fedtide_proto.messages.setup import Setup
from fedtide_proto.messages.training import NativeFormat, Update
from fedtide_proto.model_layout import Layout, ModelState
from fedtide_proto.secure_aggregation.encoding import fits
from fedtide_proto.secure_aggregation.summands import Summand, summand_of, write_summand

if TYPE_CHECKING:  # Opacus is an extra, and takes seconds to import.
    from fedtide_client.privacy.example_level import ExampleLevel

log = logging.getLogger("fedtide")


class Protection:
    def __init__(
        self, setup: Setup, policy: SitePolicy, task: Task, layout: Layout, *, simulated: bool
    ) -> None:
        """The server's terms are refused if the site's own ask for more."""
        self.terms = Terms(**setup.privacy)
        policy.terms.check_offer(self.terms)
        self._layout, self._own_loop = layout, bool(task.train)
        self.example_level: ExampleLevel | None = None
        if self.terms.unit == "example":
            check_example_level(task)
            from fedtide_client.privacy import example_level

            self.example_level = example_level.ExampleLevel(
                self.terms, policy, task, setup, simulated=simulated
            )

    def examples(self, trainer: Trainer, client: str) -> int:
        """The count that the server is told. The first call also checks that DP-SGD can train this client."""
        if self.example_level and self.example_level.load(trainer, client):
            self.example_level.check(trainer, client)
        count = trainer.examples(client)
        return count if self.terms.discloses("counts") else min(count, 1)

    def reply(
        self,
        client: str,
        update: Update,
        sent: ModelState,
        round: int,
        format: NativeFormat,
        clip: float | None = None,
    ) -> RecordDict:
        """Under secure aggregation this is the summand in clear, which the ClientApp keeps and masks.

        With this round's `clip`, the reply also says whether the update was longer than that.
        """
        terms = self.terms
        if terms.unit == "client":
            check_buffers(
                self._layout,
                sent,
                sent._replace(float_buffers=update.float_buffers, int_buffers=update.int_buffers),
            )
            update, was_clipped = _clipped(update, sent, min(terms.clip, clip or math.inf))
            update = replace(update, metrics={CLIPPED: float(was_clipped)}) if clip else update
        if not terms.discloses("counts"):
            update = replace(update, examples=1)
            if terms.unit:  # Steps can follow the number of examples.
                update = replace(update, steps=0, epoch_steps=0)
        if terms.secure_aggregation:
            reply = write_summand(self._checked_summand(update, sent))
        else:
            update = replace(update, delta=update.delta.to(self._layout.dtype))
            reply = format.write_update(update, round, client)
        return with_epsilon(reply, self.example_level.epsilon(client)) if self.example_level else reply

    def evaluation(self, metrics: dict[str, float]) -> RecordDict:
        """The summand of an evaluation. Which of its metrics have a value does not show in their names."""
        if metrics:
            metrics = dict.fromkeys(("accuracy", "averaged_accuracy"), math.nan) | metrics
        if math.isnan(metrics.get("loss", 0)):
            metrics = dict.fromkeys(metrics, math.nan)
        return write_summand(Summand(metrics=metrics))

    def _checked_summand(self, update: Update, sent: ModelState) -> Summand:
        summand = summand_of(update, sent, own_loop=self._own_loop)
        if not fits(summand):
            raise RefusalError(
                NOT_FINITE, "its update or its loss is not finite, or too large for a secure sum"
            )
        if update.norm > (bound := self.terms.max_update_norm or math.inf):
            raise RefusalError(TOO_LARGE, f"the norm of its update is over the bound of {bound:g}")
        return summand


def check_example_level(task: Task) -> None:
    if task.train:
        raise InputError(
            'privacy.unit = "example" trains with DP-SGD, and the task has its own `train`. Remove one.'
        )
    if not find_spec("opacus"):
        raise InputError('privacy.unit = "example" needs Opacus. Install it: pip install opacus')


def _clipped(update: Update, sent: ModelState, clip: float) -> tuple[Update, bool]:
    """Keep only the clipped delta, in float64. If not finite it becomes zero, as a rejection would leak."""
    delta = update.delta.double()
    if not math.isfinite(length := float(delta.norm())):
        _warn_of_divergence()
        delta, length = torch.zeros_like(delta), 0.0
    delta = delta * (clip / length) if length > clip else delta
    clipped = Update(delta, sent.float_buffers, sent.int_buffers, update.examples, 0.0, update.steps)
    return clipped, length > clip


@cache
def _warn_of_divergence() -> None:
    log.warning(
        "An update was not finite, and zero was sent in its place. Lower local.lr, or check the data."
    )

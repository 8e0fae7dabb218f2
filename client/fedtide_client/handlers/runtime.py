"""One process's share of a run: its task, and the trainer built for the server's setup."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

import torch
from flwr.app import MetricRecord, RecordDict
from torch import Tensor

from fedtide_client.data.batches import NoExamplesError
from fedtide_client.evaluation.evaluator import EvaluationResult, Evaluator
from fedtide_client.model.local_model import ModelConfig
from fedtide_client.personal.delivery import Delivery
from fedtide_client.personal.layers import PERSONAL, PersonalLayers, check_kept, initial_values
from fedtide_client.privacy.protection import Protection
from fedtide_client.probes.measurement import answer_probe
from fedtide_client.site.policy import SitePolicy
from fedtide_client.task import Task
from fedtide_client.training.trainer import Trainer
from fedtide_proto.errors import FedtideError, MismatchError
from fedtide_proto.messages import training
from fedtide_proto.messages.compression import CompressedFormat
from fedtide_proto.messages.privacy import Disclosure, RefusalError, read_clip
from fedtide_proto.messages.probe import PROBE
from fedtide_proto.messages.results import RESULTS
from fedtide_proto.messages.setup import Setup
from fedtide_proto.model_layout import Layout
from fedtide_proto.secure_aggregation.summands import Summand, write_summand


class ClientRuntime:
    """Answers requests. The ClientApp asks for one client at a time, and the simulator for a cohort."""

    def __init__(
        self,
        task: Task,
        setup: Setup,
        frozen: Mapping[str, Tensor],
        device: str,
        simulated: bool = False,
        policy: SitePolicy | None = None,
    ) -> None:
        """A `simulated` cohort may be trained together."""
        torch.set_num_threads(setup.threads)
        self.task, layout = task, Layout.parse(setup.layout)
        policy = policy or SitePolicy()
        check_kept(layout, [*task.personal, *policy.personal])
        self._protection = Protection(setup, policy, task, layout, simulated=simulated)
        self.terms, private = self._protection.terms, self._protection.example_level
        config = ModelConfig(
            task, setup.seed, device, frozen, layout.whole, setup.batch_size, setup.precision
        )
        self.trainer = Trainer(
            replace(config, task=private.task) if private else config,
            private.engine if private else setup.engine,
            together=simulated and not layout.personal,  # A stack starts from one model.
        )
        exact = training.LocalFormat if simulated else training.NativeFormat
        self.format = CompressedFormat(layout, setup.seed) if setup.compression else exact(layout)
        self._evaluator = cache(partial(Evaluator, config, setup.evaluation_batch_size))
        self._layers = PersonalLayers(layout, initial_values(layout, frozen, task, setup.seed))
        self._delivery = Delivery(self.trainer, self._layers, config, setup, self._evaluator)

    def examples(self, client: str) -> int:
        """The count that the server is told."""
        return self._protection.examples(self.trainer, client)

    def train(self, clients: Sequence[str], requests: Sequence[RecordDict]) -> list[RecordDict | Exception]:
        """The requests are of one round, and so differ only in their shifts and personal tensors."""
        work = training.read_work(requests[0])
        sent = self.format.read_model(requests[0].get("arrays"))
        clip = read_clip(requests[0])
        if private := self._protection.example_level:
            for client in clients:
                private.load(self.trainer, client)
        replies: list[RecordDict | Exception] = []
        results = self._layers.train(self.trainer, sent, work, clients, requests)
        for client, (result, personal) in zip(clients, results, strict=True):
            if private and isinstance(result, RefusalError):
                private.note_spent(client)
            if isinstance(result, Exception):
                replies.append(result)
                continue
            try:
                reply = self._protection.reply(client, result, sent, work.round, self.format, clip)
                if personal:
                    reply[PERSONAL] = training.write_tensors(personal)
                replies.append(reply)
            except FedtideError as refusal:
                replies.append(refusal)
        return replies

    def answer(self, kind: str, client: str, request: RecordDict) -> RecordDict:
        """To a request of any kind in `QUERIES`."""
        return QUERIES[kind](self, client, request)

    def evaluate(self, client: str, request: RecordDict) -> RecordDict:
        if not self.terms.discloses("evaluations"):
            raise MismatchError("Its evaluations are outside [privacy], so it sends none.")
        metrics, examples = self._evaluate(client, request)
        if self.terms.secure_aggregation:
            return self._protection.evaluation(metrics)
        told = examples if self.terms.discloses("counts") else min(examples, 1)
        return RecordDict({"metrics": MetricRecord({**metrics, training.EXAMPLES: told})})

    def _evaluate(self, client: str, request: RecordDict) -> tuple[dict[str, float], int]:
        def evaluate(record: str) -> EvaluationResult:
            state = self._layers.whole(self.format.read_model(request.get(record)), request)
            return self._evaluator().evaluate(state, client)

        try:
            last = evaluate("arrays")
        except NoExamplesError:  # It then does not count toward the metric's coverage.
            return {}, 0
        averaged = evaluate("averaged")
        metrics = last.metrics | {f"averaged_{name}": value for name, value in averaged.metrics.items()}
        return metrics, last.examples

    def probe(self, client: str, request: RecordDict) -> RecordDict:
        if self.terms.protects_updates:
            raise MismatchError("Probes are outside [privacy], so it answers none.")
        return answer_probe(self.trainer, self.format, client, request)

    def results(self, client: str, request: RecordDict) -> RecordDict:
        self.examples(client)  # Under `flwr run`, each message has a new process.
        return self._delivery.answer(client, request, self.format)


_Reply = TypeVar("_Reply")
Query = Callable[[ClientRuntime, str, RecordDict], _Reply]

QUERIES: dict[str, Query[RecordDict]] = {
    training.EVALUATE: ClientRuntime.evaluate,
    PROBE: ClientRuntime.probe,
    RESULTS: ClientRuntime.results,
}
"""By message type: how a client that has been set up answers everything but training."""


def answers(kind: str, disclosed_as: Disclosure | None = None) -> Callable[[Query[Summand]], None]:
    """Register how clients answer a job's `query.NAME` with values that can be added up.

    Under secure aggregation they are masked. No noise covers them, so under differential privacy they are
    sent only if the run discloses them.
    """

    def register(query: Query[Summand]) -> None:
        def answer(runtime: ClientRuntime, client: str, request: RecordDict) -> RecordDict:
            if runtime.terms.unit and disclosed_as not in runtime.terms.disclose:
                raise MismatchError(f"Its answer to {kind} is outside [privacy], so it sends none.")
            return write_summand(query(runtime, client, request))

        QUERIES[kind] = answer

    return register

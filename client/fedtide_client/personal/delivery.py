"""A site's answer to the last message of a run."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from flwr.app import ConfigRecord, RecordDict

from fedtide_client.data.batches import BatchSampler, Examples, NoExamplesError
from fedtide_client.errors import Attempt, describe
from fedtide_client.evaluation.evaluator import Evaluator
from fedtide_client.model.local_model import ModelConfig
from fedtide_client.model.module_state import read_tensors
from fedtide_client.personal.choice import Chooser
from fedtide_client.personal.folder import ATTRIBUTES, DELIVERED, OWN_RESULTS
from fedtide_client.personal.layers import PersonalLayers
from fedtide_client.personal.scoring import Scorer
from fedtide_client.training.trainer import Trainer
from fedtide_proto.messages import training
from fedtide_proto.messages.privacy import Terms
from fedtide_proto.messages.results import MODELS, Choice, Request, SiteResult, sharing
from fedtide_proto.messages.setup import Setup, read_json, write_json
from fedtide_proto.model_layout import Layout, ModelState
from fedtide_proto.score_counts import SIZE
from fedtide_proto.secure_aggregation.summands import Summand, write_summand

log = logging.getLogger("fedtide")


class Delivery:
    def __init__(
        self,
        trainer: Trainer,
        layers: PersonalLayers,
        config: ModelConfig,
        setup: Setup,
        evaluator: Callable[[], Evaluator],
    ) -> None:
        self._trainer, self._layers, self._config, self._setup = trainer, layers, config, setup
        self._held_out = evaluator
        self._terms = Terms(**setup.privacy)
        self._batch_size = setup.evaluation_batch_size or setup.batch_size

    def answer(self, client: str, content: RecordDict, format: training.NativeFormat) -> RecordDict:
        """Beside what may be sent, the reply has the records that the site's folder takes out of it."""
        request = Request(**read_json(content))
        shared = self._layers.whole(format.read_model(content.get("arrays")), content)
        first = format.read_model(content.get("first", content["arrays"]))
        chosen: Choice = "shared"
        states: dict[Choice, ModelState] = {chosen: shared}
        # A model that was trained without noise would lose the guarantee, and so would its metrics.
        if request.tune and self._terms.unit != "example":
            first = self._layers.whole(first, RecordDict())
            with Attempt(any_error=True) as choosing:
                chooser = Chooser(self._trainer, client, training.read_work(content), self._batch_size)
                chosen, states = chooser.choose(shared, request.tune, first, request.alone)
            if choosing.error:
                log.warning("Client %s could not train by itself: %s.", client, describe(choosing.error))
        result = self._score(client, chosen, states, request) if request.scores else SiteResult()
        result.model = chosen
        reply = self._disclosed(result)
        reply[OWN_RESULTS] = ConfigRecord({"text": result.model_dump_json()})
        reply.update(self._files(states[chosen], request.with_frozen))
        return reply

    def _score(
        self, client: str, chosen: Choice, states: dict[Choice, ModelState], request: Request
    ) -> SiteResult:
        config, evaluator = self._config, self._held_out()
        if not config.task.client_test_data and len(states) == 1 and not self._terms.protects_updates:
            config, evaluator = self._on_all_examples
        with Attempt(any_error=True) as scoring:
            examples = Examples.for_evaluation(config.task, config.seed, client)
            examples.require_some()
            sampler = BatchSampler(examples, None, config.seed, 0, client)
            scorer = Scorer(
                self._trainer.model,
                sampler,
                lambda state: evaluator.evaluate(state, client).metrics,
                self._batch_size,
                request.threshold,
                request.described,
            )
            return scorer.score(chosen, states)
        if scoring.error is None or isinstance(scoring.error, NoExamplesError):
            return SiteResult(missing="it has no held-out examples")
        log.warning("Client %s could not measure its model: %s.", client, describe(scoring.error))
        return SiteResult(missing="its evaluation failed, as its log explains")

    @cached_property
    def _on_all_examples(self) -> tuple[ModelConfig, Evaluator]:
        """For a run that only validates a model, at sites that hold nothing out."""
        task = self._config.task
        config = replace(self._config, task=replace(task, client_test_data=task.client_data))
        return config, Evaluator(config, self._setup.evaluation_batch_size)

    def _disclosed(self, result: SiteResult) -> RecordDict:
        match sharing(self._terms):
            case "all":
                return write_json(result.model_dump())
            case "metrics":
                return write_json(result.model_dump(include={"model", "missing", "metrics"}))
            case "sum":
                counts = np.array([result.counts.get(model, [0] * SIZE) for model in MODELS], float)
                return write_summand(Summand(buffers=counts.ravel()))
        return write_json({})

    def _files(self, state: ModelState, with_frozen: bool) -> RecordDict:
        model = self._trainer.model
        layout = model.layout
        if with_frozen:
            model.load(state, training=False)
            tensors = layout.unpack(state, layout.frozen(read_tensors(model.module)))
        else:
            tensors = Layout(tuple(spec for spec in layout.specs if spec.role != "frozen")).unpack(state, {})
        attributes = {str(spec): value for spec, value in layout.attributes(state).items()}
        return RecordDict(
            {DELIVERED: training.write_tensors(tensors), ATTRIBUTES: training.write_tensors(attributes)}
        )

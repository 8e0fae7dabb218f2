"""Fedtide's Flower ClientApp. It holds no state of the algorithm."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod
from torch import Tensor
from torch.nn.parameter import is_lazy

from fedtide_client.errors import DeviceError
from fedtide_client.failures import Failures
from fedtide_client.handlers.runtime import QUERIES, ClientRuntime
from fedtide_client.model.built import build_model
from fedtide_client.model.module_state import read_tensors
from fedtide_client.personal.folder import SiteModels
from fedtide_client.site.folder import SiteFolder
from fedtide_client.site.policy import SitePolicy
from fedtide_client.survey import summary_for
from fedtide_client.task import SurveyedTask, Task
from fedtide_proto.errors import MismatchError
from fedtide_proto.messages import training
from fedtide_proto.messages.privacy import BUDGET_SPENT, RefusalError
from fedtide_proto.messages.setup import CLIENT_ID, Setup, check_shared, digest, read_json, write_json
from fedtide_proto.model_layout import Layout
from fedtide_proto.secure_aggregation.client import Participant
from fedtide_proto.secure_aggregation.summands import is_summand

_READY = "ready"
"""Is in a node's state from when its data has passed the checks until DP-SGD fails."""


class Handlers:
    """Each takes the roster id, the request's content and the node's state, and gives the reply's content."""

    def __init__(
        self,
        source: Task | SurveyedTask,
        shared: Mapping[str, Any],
        device: str,
        policy: SitePolicy | None = None,
        stop: Callable[[Exception], None] = lambda error: None,
    ) -> None:
        """`stop` may end the process. If it does not, the client takes no more turns."""
        self._policy = policy or SitePolicy()
        self.stop = stop
        self._took_turn: dict[str, bool] = {}
        self._source = source
        self._shared = shared
        self._device = device
        self._checked_run = self._hashed_run = ""
        self._runtime: tuple[object, ClientRuntime] | None = None
        self._frozen: dict[str, Mapping[str, Tensor]] = {"": {}}
        """By digest: the tensors to put into the task's model, which are none if it has them already."""

    @property
    def spent_before_any_turn(self) -> list[str]:
        """The clients that have refused a turn for their privacy budget, and have taken none."""
        return [client for client, took in self._took_turn.items() if not took]

    def survey(self, client: str, request: RecordDict, state: RecordDict) -> RecordDict:
        check_shared(self._shared, read_json(request))
        if not isinstance(self._source, SurveyedTask):
            raise MismatchError(
                "The server's task needs a summary of the data, and this client's gives none."
            )
        if not self._policy.terms.discloses("summaries"):
            raise MismatchError(
                'It sends a summary of its data only if its privacy.disclose has "summaries".'
            )
        summary = summary_for(self._source, client, request, self._policy.terms)
        return write_json({"client": client, "summary": summary})

    def setup(self, client: str, request: RecordDict, state: RecordDict) -> RecordDict:
        # Flower's runtime starts a process for each message, and only the node's state lives on.
        state.clear()
        # Nothing else is taken, or a server could plant the keys of a secure sum.
        state.update({name: request[name] for name in ("json", "frozen") if name in request})
        if not self._has_frozen(Setup(**read_json(state)), state):
            return write_json({"client": client, "needs": "frozen"})
        examples = self.runtime(state).examples(client)
        state[_READY] = ConfigRecord()
        return write_json({"client": client, "examples": examples})

    def train(self, client: str, request: RecordDict, state: RecordDict) -> RecordDict:
        if _READY not in state:
            raise MismatchError("It has stopped training, as its log explains.")
        runtime = self.runtime(state)
        [result] = runtime.train([client], [self._models.give(client, request)])
        if isinstance(result, RefusalError):
            if result.code == BUDGET_SPENT:
                self._took_turn.setdefault(client, False)
        elif isinstance(result, Exception) and runtime.terms.unit == "example":
            # Each new try would spend a turn, and start from whatever a row has left in the task's code.
            del state[_READY]
            self.stop(result)
        if isinstance(result, Exception):
            raise result
        self._took_turn[client] = True
        return self._to_send(client, result, state)

    def answer(self, kind: str, client: str, request: RecordDict, state: RecordDict) -> RecordDict:
        runtime = self.runtime(state)
        return self._to_send(client, runtime.answer(kind, client, self._models.give(client, request)), state)

    def share(self, client: str, request: RecordDict, state: RecordDict) -> RecordDict:
        return Participant(client, state, self._policy.identity).share(request)

    def mask(self, client: str, request: RecordDict, state: RecordDict) -> RecordDict:
        return Participant(client, state).mask(request)

    def unmask(self, client: str, request: RecordDict, state: RecordDict) -> RecordDict:
        return Participant(client, state).unmask(request)

    def _to_send(self, client: str, reply: RecordDict, state: RecordDict) -> RecordDict:
        """Without what the site keeps. Under secure aggregation, public keys take the place of the rest."""
        terms, reply = self.runtime(state).terms, self._models.take(client, reply)
        if not (terms.secure_aggregation and is_summand(reply)):
            return reply
        smallest = max(2, terms.min_cohort, self._policy.terms.min_cohort)
        return Participant(client, state, self._policy.identity).advertise(reply, smallest)

    def runtime(self, state: RecordDict) -> ClientRuntime:
        """The runtime for the setup in `state`, which all the clients of a process share."""
        key = state["json"]["text"]
        if self._runtime is None or self._runtime[0] != key:
            setup = Setup(**read_json(state))
            frozen = (
                training.read_tensors(state, "frozen")
                if "frozen" in state
                else self._frozen.get(setup.frozen)
            )
            self._runtime = (
                key,
                ClientRuntime(self._task(setup), setup, frozen or {}, self._device, policy=self._policy),
            )
            self._models = SiteModels(self._policy.folder or SiteFolder.at(None), setup)
        return self._runtime[1]

    def _task(self, setup: Setup) -> Task:
        if setup.run != self._checked_run:
            check_shared(self._shared, setup.shared)
            self._checked_run = setup.run
        if isinstance(self._source, Task):
            return self._source
        if setup.agreement is None:
            raise MismatchError("This client's task needs a survey, and the server's makes none.")
        if setup.privacy.get("unit") == "example":
            return self._source.build(self._source.protect_examples(setup.agreement))
        return self._source.build(setup.agreement)

    def _has_frozen(self, setup: Setup, state: RecordDict) -> bool:
        if "frozen" in state:
            self._frozen = {"": {}, setup.frozen: training.read_tensors(state, "frozen")}
        elif setup.frozen not in self._frozen and setup.run != self._hashed_run:
            own = read_tensors(build_model(self._task(setup), setup.seed))
            self._hashed_run = setup.run
            names = [spec.names[0] for spec in Layout.parse(setup.layout).having("frozen")]
            own_frozen = {name: own[name] for name in names if name in own and not is_lazy(own[name])}
            self._frozen[digest(own_frozen)] = {}
        return setup.frozen in self._frozen


def client_app(handlers: Handlers, mods: list[Mod] | None = None) -> ClientApp:
    app, failures = ClientApp(mods=mods), Failures()

    def answering(
        handler: Callable[[str, RecordDict, RecordDict], RecordDict],
    ) -> Callable[[Message, Context], Message]:
        def answer(request: Message, context: Context) -> Message:
            client = str(context.node_config[CLIENT_ID])
            try:
                return Message(handler(client, request.content, context.state), reply_to=request)
            except Exception as error:
                if isinstance(error, DeviceError):
                    handlers.stop(error)
                return Message(failures.report(client, error), reply_to=request)

        return answer

    for query in "survey", "setup", "share", "mask", "unmask":
        app.query(query)(answering(getattr(handlers, query)))
    app.train()(answering(handlers.train))
    for kind in QUERIES:
        category, _, action = kind.partition(".")
        getattr(app, category)(action or "default")(answering(partial(handlers.answer, kind)))
    return app

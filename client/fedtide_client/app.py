"""Fedtide's Flower ClientApp. It holds no state of the algorithm."""

from collections.abc import Callable, Mapping
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from fedtide_client.failures import Failures
from fedtide_client.runtime import Site, check_shared
from fedtide_client.task import SurveyedTask, Task
from fedtide_proto import flower_internals
from fedtide_proto.errors import MismatchError
from fedtide_proto.messages import training
from fedtide_proto.messages.training import Setup

CLIENT_ID = "client-id"
"""The key of `Context.node_config` that holds a node's roster id."""


class Handlers:
    """Each takes the roster id, the order's content and the node's state, and gives the reply's content."""

    def __init__(self, source: Task | SurveyedTask, shared: Mapping[str, Any], device: str) -> None:
        self._source = source
        self._shared = shared
        self._device = device
        self._site: tuple[object, Site] | None = None

    def survey(self, client: str, order: RecordDict, state: RecordDict) -> RecordDict:
        check_shared(self._shared, training.read_json(order))
        if not isinstance(self._source, SurveyedTask):
            raise MismatchError(
                "The server's task needs a summary of the data, and this client's gives none."
            )
        return training.write_json({"client": client, "summary": self._source.describe(client)})

    def setup(self, client: str, order: RecordDict, state: RecordDict) -> RecordDict:
        # Flower's runtime starts a process for each message, and only the node's state lives on.
        state.update(order)
        return training.write_json({"client": client, "examples": self.site(state).trainer.examples(client)})

    def train(self, client: str, order: RecordDict, state: RecordDict) -> RecordDict:
        [result] = self.site(state).train([client], [order])
        if isinstance(result, Exception):
            raise result
        return result

    def evaluate(self, client: str, order: RecordDict, state: RecordDict) -> RecordDict:
        return self.site(state).evaluate(client, order)

    def probe(self, client: str, order: RecordDict, state: RecordDict) -> RecordDict:
        return self.site(state).probe(client, order)

    def site(self, state: RecordDict) -> Site:
        """The site for the setup in `state`, which all the clients of a process share."""
        key = state["json"]["text"]
        if self._site is None or self._site[0] != key:
            setup = Setup(**training.read_json(state))
            check_shared(self._shared, setup.shared)
            task = self._source
            if isinstance(task, SurveyedTask):
                if setup.agreement is None:
                    raise MismatchError("This client's task needs a survey, and the server's makes none.")
                task = task.build(setup.agreement)
            self._site = key, Site(task, setup, training.read_tensors(state, "frozen"), self._device)
        return self._site[1]


def client_app(handlers: Handlers, mods: list[Mod] | None = None) -> ClientApp:
    app, failures = ClientApp(mods=mods), Failures()

    def answering(
        handler: Callable[[str, RecordDict, RecordDict], RecordDict],
    ) -> Callable[[Message, Context], Message]:
        def answer(order: Message, context: Context) -> Message:
            client = str(context.node_config[CLIENT_ID])
            try:
                return flower_internals.reply(handler(client, order.content, context.state), order)
            except Exception as error:
                return flower_internals.reply(failures.report(client, error), order)

        return answer

    app.query("survey")(answering(handlers.survey))
    app.query("setup")(answering(handlers.setup))
    app.query("probe")(answering(handlers.probe))
    app.train()(answering(handlers.train))
    app.evaluate()(answering(handlers.evaluate))
    return app

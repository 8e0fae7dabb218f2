"""A whole networked run with no process and no waiting: the real ClientApp on a made-up clock."""

import heapq
import itertools
import math

from flwr.app import Context, RecordDict

from fedtide.experiment.loading import load_experiment
from fedtide.experiment.prepared import Prepared
from fedtide.experiment.privacy import site_policy
from fedtide.runtime.backends import RemoteBackend
from fedtide.runtime.run import Runner
from fedtide_client.handlers.app import Handlers, client_app
from fedtide_proto.flower_internals import ErrorCode, set_id
from fedtide_proto.messages.setup import CLIENT_ID
from fedtide_server.storage.run_directory import RunDirectory
from fedtide_server.transport.grid import EventGrid, failed
from support.processes import ledger


class ScriptedGrid(EventGrid):
    """Each client is a process of its own, which works on one request at a time."""

    def __init__(self, app=None):
        super().__init__()
        self.app, self.now = app, 0.0
        self.clock = lambda: self.now
        self.seconds = lambda id, request: 1.0 if request.metadata.message_type == "train" else 0.0
        """How long a client takes over a request."""
        self.tamper = lambda id, request, reply: reply
        self._numbers = itertools.count(2)
        self._agenda, self._contexts, self._free_at, self._open, self._arrived = [], {}, {}, {}, {}

    def at(self, time, action):
        heapq.heappush(self._agenda, (time, next(self._numbers), action))

    def connect(self, *ids):
        for id in ids:
            node = next(self._numbers)
            self._contexts[node] = Context(1, node, {CLIENT_ID: id}, RecordDict(), {})

    def disconnect(self, *ids):
        for node in [node for node in self._contexts if self.client_of(node) in ids]:
            del self._contexts[node]
            for message_id in [id for id, its_node in self._open.items() if its_node == node]:
                self._deliver(failed(message_id, node, ErrorCode.NODE_UNAVAILABLE, "it disconnected"))

    def client_of(self, node):
        return self._contexts[node].node_config[CLIENT_ID] if node in self._contexts else None

    def get_node_ids(self):
        return list(self._contexts)

    def push_messages(self, messages):
        ids = []
        for request in messages:
            set_id(request, message_id := str(next(self._numbers)))
            self._open[message_id] = node = request.metadata.dst_node_id
            ids.append(message_id)
            if (id := self.client_of(node)) is None:
                self._deliver(failed(message_id, node, ErrorCode.NODE_UNAVAILABLE, "it disconnected"))
                continue
            reply = self.tamper(id, request, self.app(request, self._contexts[node]))
            done = max(self.now, self._free_at.get(node, 0)) + self.seconds(id, request)
            if done < math.inf:
                self._free_at[node] = done
                self.at(done, lambda reply=reply: self._deliver(reply))
        self._advance(self.now)
        return ids

    def pull_messages(self, message_ids):
        wanted = set(message_ids)
        return [self._arrived.pop(id) for id in list(self._arrived) if id in wanted]

    def cancel(self, message_ids):
        for message_id in message_ids:
            self._open.pop(message_id, None)
            self._arrived.pop(message_id, None)

    def wait(self, seconds):
        self.check()
        upcoming = self._agenda[0][0] if self._agenda else math.inf
        self._advance(min(upcoming, math.inf if seconds is None else self.now + max(seconds, 1e-9)))
        assert self.now < 1e6, "the run waits for ever"
        self.check()

    def _advance(self, time):
        self.now = max(self.now, time)
        while self._agenda and self._agenda[0][0] <= self.now:
            heapq.heappop(self._agenda)[2]()

    def _deliver(self, reply):
        if self._open.pop(reply.metadata.reply_to_message_id, None):
            self._arrived[reply.metadata.reply_to_message_id] = reply


class ScriptedRun:
    """Script `grid`, then call `run`. Clients in `absent` are not connected at the start."""

    def __init__(self, experiment, out, absent=(), start="new", **given):
        self.prepared, self.out, self._start = Prepared.of(load_experiment(experiment), **given), out, start
        task = self.prepared.task
        policy = site_policy(self.prepared.experiment, out.parent)
        self.grid = ScriptedGrid(client_app(Handlers(task.source, task.shared, "cpu", policy)))
        self.grid.connect(*(id for id in self.prepared.experiment.clients.ids if id not in absent))

    def run(self):
        with RunDirectory(self.out, self._start) as directory:
            return Runner(self.prepared, directory, "cpu").on(RemoteBackend(self.prepared, self.grid))

    @property
    def ledger(self):
        return ledger(self.out)

"""The simulator's Grids keep the contract of Flower's, over any executor."""

import numpy as np
import pytest
from flwr.app import Message, RecordDict

from fedtide.runtime.simulation import LocalGrid, TimedGrid
from fedtide_proto.messages.setup import read_json, write_json


class Echo:
    def run(self, kind, clients, requests):
        return [write_json({"answer": f"{kind} {client}"}) for client in clients]


@pytest.fixture(params=["local", "racing", "timed"])
def grid(request):
    if request.param == "timed":
        return TimedGrid("abc", Echo(), np.array([1.0, 2, 3]))
    return LocalGrid("abc", Echo(), race_seed=0 if request.param == "racing" else None)


def requests(grid, *kinds):
    nodes = zip(grid.get_node_ids(), kinds, strict=True)
    return [Message(RecordDict(), node, kind, group_id="1") for node, kind in nodes]


def test_each_request_gets_its_own_reply_whatever_its_kind(grid):
    sent = requests(grid, "train", "evaluate", "train")
    replies = {reply.metadata.reply_to_message_id: reply for reply in grid.send_and_receive(sent)}
    answers = [read_json(replies[request.metadata.message_id].content)["answer"] for request in sent]
    assert answers == ["train a", "evaluate b", "train c"]


def test_a_reply_is_delivered_once_only_when_asked_for_and_never_after_a_cancel(grid):
    first, second, third = grid.push_messages(requests(grid, "train", "train", "train"))
    grid.cancel([second])
    seconds = 3 * isinstance(grid, TimedGrid)
    grid.wait(seconds)
    assert [reply.metadata.reply_to_message_id for reply in grid.pull_messages([first, second])] == [first]
    grid.wait(seconds)
    assert len(grid.pull_messages([first, second, third])) == 1


def test_closing_a_gathering_cancels_the_rest(grid):
    sent = requests(grid, "train", "train", "train")
    arrivals = grid.gather(sent, 10)
    place, reply = next(arrivals)
    arrivals.close()
    assert reply.metadata.src_node_id == sent[place].metadata.dst_node_id
    grid.wait(3 * isinstance(grid, TimedGrid))
    assert grid.pull_messages([request.metadata.message_id for request in sent]) == []

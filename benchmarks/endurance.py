"""What one server can bear.

python benchmarks/endurance.py [churn] [streams] [silence] [outage]

`silence` takes ten minutes and `outage` three, nearly all of it idle.
"""

import asyncio
import random
import sys
import time
from urllib.request import urlopen

import grpc
import psutil
from empty import Idle, Server, connect, fork, forked, mean_round
from flwr.app import Context, RecordDict
from prometheus_client.parser import text_string_to_metric_families

from fedtide_client.handlers.app import client_app
from fedtide_proto import flower_internals
from fedtide_proto.messages.setup import CLIENT_ID
from fedtide_proto.wire import limits
from fedtide_proto.wire.fleet_pb2 import Frame, Hello
from fedtide_proto.wire.framing import Unpacker, pack


def metric(server, name):
    try:
        with urlopen(f"http://{server.metrics}/metrics") as page:
            families = text_string_to_metric_families(page.read().decode())
    except OSError:
        return 0
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def until(condition):
    began = time.monotonic()
    while not condition():
        assert time.monotonic() - began < 600, "the condition never came true"
        time.sleep(0.01)
    return time.monotonic() - began


def churn():
    """Every second a process is killed and restarted, and one reply in a thousand is late."""
    rounds, chance = 100_000, random.Random(0)

    def nap(client, round):
        return 0.06 if (round * 7 + int(client)) % 1000 == 0 else 0

    with Server(1000, 12, rounds, per_round=3, strategy="auto", deadline=0.05, patience=0) as server:
        calls = [(server.address, [str(id) for id in range(n, 12, 3)], 1000) for n in range(3)]
        with forked(connect, calls, nap=nap) as processes:
            memory, restarts = {}, 0
            while (done := metric(server, "fedtide_rounds_total")) < rounds - 2000:
                memory[int(done) // 10_000] = psutil.Process(server.process.pid).memory_info().rss
                time.sleep(1)
                victim = chance.randrange(3)
                processes[victim].kill()
                processes[victim].join()
                processes[victim] = fork.Process(target=connect, args=calls[victim], kwargs={"nap": nap})
                processes[victim].start()
                restarts += 1
            lines = server.finish()
    late = sum(len(line.get("staleness", ())) for line in lines)
    print(f"{len(lines):,} rounds, {restarts} restarts, {late} late updates")
    print("  MB at the end of each 10,000 rounds:", *(f"{rss / 1e6:.1f}" for rss in memory.values()))


def _hold_streams(address, ids):
    """A connection and a stream for each id, on one event loop, since threads for all would not fit."""
    flower_internals.allow_messages()
    app = client_app(Idle(1000))

    async def hold(id, welcomed):
        context = Context(flower_internals.RUN_ID, 0, {CLIENT_ID: id}, RecordDict(), {})
        options = (*limits.channel_options(), ("grpc.use_local_subchannel_pool", 1))
        async with grpc.aio.insecure_channel(address, options) as channel:
            call = channel.stream_stream(
                "/fedtide.v1.Fleet/Connect", Frame.SerializeToString, Frame.FromString
            )(wait_for_ready=True)
            await call.write(Frame(hello=Hello(version=limits.VERSION, clients=[id], instance=id)))
            async for frame in call:
                welcomed.set()
                if frame.HasField("batch"):
                    batch = Unpacker(frame.batch, limits.BATCH_BYTES)
                    batch.feed(list(map(memoryview, frame.chunks)))
                    for reply in pack([app(batch.messages()[0], context)]):
                        await call.write(Frame.FromString(reply))

    async def join_gradually():
        async with asyncio.TaskGroup() as group:
            for id in ids:
                group.create_task(hold(id, welcomed := asyncio.Event()))
                await welcomed.wait()

    asyncio.run(join_gradually())


def streams():
    for count in 200, 2000:
        with Server(1000, count, 100, per_round=100) as server:
            until(lambda: metric(server, "fedtide_clients"))
            calls = [(server.address, [str(id) for id in range(n, count, 4)]) for n in range(4)]
            with forked(_hold_streams, calls):
                until(lambda: metric(server, "fedtide_rounds_total"))
                process = psutil.Process(server.process.pid)
                threads, sockets = process.num_threads(), len(process.net_connections())
                lines = server.finish()
        print(
            f"{count:,} streams: {sockets:,} sockets, {threads} threads, peak {server.peak / 1e6:.0f} MB, "
            f"{mean_round([line['time'] for line in lines]):.0f} ms for a round of 100, "
            f"{sum(len(line['missed']) for line in lines)} missed"
        )


def silence():
    server = Server(1000, 1, 2, deadline=900)
    with server, forked(connect, [(server.address, ["0"], 1000)], nap=lambda _, round: 610 * (round == 1)):
        first, _ = server.finish()
    print(f"After {first['seconds']['train']:.0f} s of silent training, counted: {first['weights']}")


def outage():
    """With default settings, half the roster is killed or frozen for a minute."""
    for fault in "kill", "suspend":
        with Server(1000, 4, 10**8) as server:
            stayers, leavers = ([(server.address, ids, 1000)] for ids in (["0", "1"], ["2", "3"]))
            with forked(connect, stayers), forked(connect, leavers) as [process]:
                until(lambda: metric(server, "fedtide_rounds_total") > 100)
                getattr(psutil.Process(process.pid), fault)()
                noticed = until(lambda: metric(server, "fedtide_clients_connected") == 2)
                time.sleep(max(0, 60 - noticed))
                with forked(connect, leavers):
                    back = until(lambda: metric(server, "fedtide_clients_connected") == 4)
                    done = metric(server, "fedtide_rounds_total")
                    until(lambda done=done: metric(server, "fedtide_rounds_total") > done + 100)
                    short = sum(len(line["weights"]) < 4 for line in server.ledger())
        print(f"{fault}: noticed in {noticed:.2f} s, back in {back:.2f} s, {short} round(s) without them")


if __name__ == "__main__":
    sections = {section.__name__: section for section in (churn, streams, silence, outage)}
    for name in sys.argv[1:] or sections:
        sections[name]()

"""What server.compression saves over a 10 Mbit/s link, and what it costs in accuracy.

python benchmarks/compression.py [link] [accuracy]
"""

import socket
import sys
import threading
import time
from contextlib import suppress

from empty import Server, connect, forked, free_address, mean_round

import fedtide
from fedtide.comparison.table import as_text

BYTES_A_SECOND = 10e6 / 8
PARAMETERS, CLIENTS = 228_586, 4


def _pump(source, sink):
    free_at = 0.0
    with suppress(OSError):
        while data := source.recv(16_384):
            free_at = max(free_at, time.monotonic() - 0.02) + len(data) / BYTES_A_SECOND
            time.sleep(max(0.0, free_at - time.monotonic()))
            sink.sendall(data)
    sink.close()


def relay(address, server):
    """Gives each connection a link of its own, of that speed in each direction."""
    with socket.create_server(("127.0.0.1", int(address.split(":")[1]))) as listener:
        while True:
            near = listener.accept()[0]
            try:
                far = socket.create_connection(("127.0.0.1", int(server.split(":")[1])))
            except OSError:
                near.close()
                continue
            for source, sink in (near, far), (far, near):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=_pump, args=(source, sink), daemon=True).start()


def link():
    print(f"{PARAMETERS:,} parameters, {CLIENTS} clients, each on 10 Mbit/s")
    for compression in False, True:
        server, address = (
            Server(PARAMETERS, CLIENTS, 15, strategy="auto", compression=compression),
            free_address(),
        )
        calls = [(address, [str(n)], PARAMETERS) for n in range(CLIENTS)]
        with server, forked(relay, [(address, server.address)]), forked(connect, calls):
            lines = server.finish()
        moved, took = sum(lines[-1]["bytes"].values()), mean_round([line["time"] for line in lines])
        print(
            f"  compression = {compression!s:<6}{moved / 1e6:6.2f} MB and {took:5.0f} ms a round", flush=True
        )


def accuracy():
    grid = {"server.compression": [False, True]}
    result = fedtide.compare("fashion-fleets", ["cycle-20"], seeds=3, grid=grid, out="runs/compression")
    print(as_text(result.rows))


if __name__ == "__main__":
    for name in sys.argv[1:] or ("link", "accuracy"):
        {"link": link, "accuracy": accuracy}[name]()

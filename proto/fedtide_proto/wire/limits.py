"""The protocol's version, limits and timing, which both ends must agree on."""

VERSION = 3

CHUNK_BYTES = 2 * 2**20
FRAME_BYTES = 16 * 2**20
"""A chunk, with room for a batch's messages."""
HEADER_BYTES = 4 * 2**20
"""What a client's frame may hold beside its chunks. Parsing takes many times that much memory."""
LONG_BLOB_BYTES = 512
"""A `bytes` value of this length or more travels, and is limited, as a tensor."""
HELLO_BYTES = 2**20
BATCH_BYTES = 64 * 2**30
"""The most that a client accepts. A server's limit follows from its model."""
TENSORS = 50_000
DIMENSIONS = 32
ID_LENGTH = 128
CLIENTS_PER_STREAM = 20_000
CERTIFICATE_BYTES = 15_000
"""The most bytes of ids in a certificate. gRPC's handshake fails if it outgrows a 16 kB TLS record."""
REASON_LENGTH = 1_000
STUDY_BYTES = 8 * 2**20
"""Of its document, which holds the settings and the files in Base64."""
STUDY_FILES = 200
SECURE_COHORT = 100
"""Clients in one secure sum. The server's work on their shares grows with the cube of this."""

UNIDENTIFIED_STREAMS = 512
SPARE_CONNECTIONS = 1_024
"""Beyond two for each client of the roster: a live one, and a dead one that has not been noticed yet."""
HELLO_SECONDS = 10.0
"""For the handshake, again for opening a stream, and again for its first frame."""
PING_SECONDS = 1.5
"""How long a stream has to show that it is alive when another claims its ids."""

HEARTBEAT_SECONDS = 10.0
"""How often each end sends an empty frame."""
SILENCE_SECONDS = 30.0
"""A connection on which no byte has arrived for this long is dropped."""
WINDOW_BYTES = 8 * 2**20
"""What may be in flight on a stream. It allows about 50 MB/s over a round trip of 100 ms."""


def channel_options() -> list[tuple[str, int]]:
    """gRPC drops a connection whose ping is not answered in time, even while other bytes arrive.

    On a slow link a ping or its answer waits behind the tensors, so a working link must carry no pings.
    Keepalive sends one only after silence, which the heartbeats prevent. gRPC's own threads answer it,
    so a process whose Python code is too busy for heartbeats stays connected too.
    """
    third = int(1000 * SILENCE_SECONDS / 3)
    return [
        ("grpc.max_receive_message_length", FRAME_BYTES),
        ("grpc.keepalive_time_ms", 2 * third),
        ("grpc.http2.ping_timeout_ms", third),
        # This one sets TCP_USER_TIMEOUT, which ends a write that the other side has stopped taking.
        ("grpc.keepalive_timeout_ms", 3 * third),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", third // 2),
        # gRPC would size its window and its HTTP/2 frames with pings during every transfer.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
        ("grpc.http2.max_frame_size", WINDOW_BYTES // 2),
    ]

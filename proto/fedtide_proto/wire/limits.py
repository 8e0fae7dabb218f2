"""The protocol's version, limits and timing, which both ends must agree on."""

VERSION = 2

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
"""Of ids in one certificate. gRPC's handshake fails once it outgrows one 16 kB TLS record."""
REASON_LENGTH = 1_000

UNIDENTIFIED_STREAMS = 512
SPARE_CONNECTIONS = 1_024
"""Beyond two for each client of the roster: a live one, and a dead one that has not been noticed yet."""
HELLO_SECONDS = 10.0
"""For the handshake, again for opening a stream, and again for its first frame."""
REFUSALS_LOGGED = 10
"""In a minute."""
PING_SECONDS = 1.5
"""How long a stream has to show that it is alive when another claims its ids."""

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", FRAME_BYTES),
    # gRPC's own threads answer these pings, so a client that is busy training stays connected.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)

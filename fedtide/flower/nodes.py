"""Which client a node is, as its node config says."""

from collections.abc import Mapping, Sequence

from fedtide_proto.errors import MismatchError
from fedtide_proto.messages.setup import CLIENT_ID

PARTITION_ID = "partition-id"


def roster_id(node_config: Mapping[str, object], roster: Sequence[str]) -> str:
    """`client-id` is an id on the roster, and `partition-id` a position on it."""
    if CLIENT_ID in node_config:
        if (id := str(node_config[CLIENT_ID])) not in roster:
            raise MismatchError(f"Its {CLIENT_ID} is {id!r:.140}, which is not on the roster. Correct it.")
        return id
    if PARTITION_ID not in node_config:
        raise MismatchError(
            f"Its node config has no id. Start it with --node-config '{CLIENT_ID}=\"NAME\"', "
            f"or with {PARTITION_ID}=0 for the first client on the roster."
        )
    position = str(node_config[PARTITION_ID])
    if not (position.isdecimal() and len(position) < 10 and int(position) < len(roster)):
        raise MismatchError(
            f"Its {PARTITION_ID} is {position:.40}, and must be a whole number from 0 to {len(roster) - 1}."
        )
    return roster[int(position)]

"""The server's half: it relays keys and shares, adds up masked vectors, and removes the masks that remain."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from Crypto.Protocol.SecretSharing import Shamir
from flwr.app import RecordDict

from fedtide_proto.errors import MalformedError
from fedtide_proto.messages.training import MOST_METRICS, read_tensors
from fedtide_proto.secure_aggregation import primitives, records
from fedtide_proto.secure_aggregation.encoding import Shape, Words
from fedtide_proto.secure_aggregation.primitives import BOX_BYTES, SEED_BYTES, Member
from fedtide_proto.wire import limits

_CREDENTIAL_BYTES = 20_000
_NAME_LENGTH = 200
_ANY_KEY = primitives.private_key(b"")


class VoidSumError(Exception):
    """The sum cannot be opened. Nothing has been learnt from it."""


class Ask(Protocol):
    def __call__(
        self, step: str, requests: Mapping[int, RecordDict], take: Callable[[int, RecordDict], None]
    ) -> None:
        """Send each member its request, and hand each reply to `take`, which may raise MalformedError."""


class Advertisement(NamedTuple):
    member: Member
    metrics: list[str]
    """The names of its metrics, whether or not it has a value for them."""
    smallest: int
    """The fewest clients of a sum that it joins."""


def read_advertisement(reply: RecordDict, id: str) -> Advertisement:
    members, metrics = records.read_members(reply), records.read(reply, "metrics", str)
    if len(members) != 1 or members[0].id != id.encode() or sum(map(len, members[0])) > _CREDENTIAL_BYTES:
        raise MalformedError("the reply does not hold this client's public keys")
    if len(metrics) > MOST_METRICS + 2 or any(len(name) > _NAME_LENGTH for name in metrics):
        raise MalformedError(f"the reply names over {MOST_METRICS} metrics, or too long a one")
    if len(smallest := records.read(reply, "smallest", int)) != 1 or smallest[0] > limits.SECURE_COHORT:
        raise MalformedError("the reply names no smallest cohort that a sum could have")
    try:
        for key in members[0].cipher_key, members[0].mask_key:
            primitives.agree(_ANY_KEY, key)
    except ValueError:
        raise MalformedError("the reply holds a public key that no peer could use") from None
    return Advertisement(members[0], metrics, smallest[0])


def secure_sum(
    members: Sequence[Member],
    weights: Sequence[float],
    shape: Shape,
    smallest: int,
    ask: Ask,
    approve: Callable[[list[int]], None] = lambda survivors: None,
    *,
    secret_weights: bool = False,
) -> tuple[Words, list[int]]:
    """The sum of the survivors' words, and their places. `smallest` is the most that any member asks for.

    `approve` gets those places before the sum can be opened, and may raise VoidSumError. With
    `secret_weights`, each member multiplies its weight by a number between 0 and 1 that only it knows.
    """
    needed, everybody = primitives.threshold(len(members), smallest), range(len(members))
    boxes: dict[int, list[bytes]] = {}
    survivors: set[int] = set()
    shares: dict[int, list[bytes]] = {}
    total = np.zeros(shape.words, np.int64)

    def take_boxes(place: int, reply: RecordDict) -> None:
        boxes[place] = _sized(records.read(reply, "boxes", bytes), [BOX_BYTES] * len(members))

    def take_masked(place: int, reply: RecordDict) -> None:
        masked = read_tensors(reply, "arrays").get("masked")
        if masked is None or (masked.dtype, masked.shape) != (torch.int64, total.shape):
            raise MalformedError("its masked update does not fit the model")
        np.add(total, masked.numpy(), out=total)
        survivors.add(place)

    def take_shares(place: int, reply: RecordDict) -> None:
        sizes = [SEED_BYTES * (peer in boxes) for peer in everybody]
        shares[place] = _sized(records.read(reply, "shares", bytes), sizes)

    def require(clients: int) -> None:
        if clients < needed:
            raise VoidSumError(f"only {clients} clients were left for the secure sum, which needs {needed}")

    require(len(members))
    ask(records.SHARE, dict.fromkeys(everybody, records.write_members(members)), take_boxes)
    require(len(boxes))
    requests = {
        place: records.write(
            boxes=[boxes[peer][place] if peer in boxes else b"" for peer in everybody],
            weight=[weights[place]],
            metrics=list(shape.metrics),
            secret_weight=[secret_weights],
        )
        for place in boxes
    }
    ask(records.MASK, requests, take_masked)
    require(len(survivors))
    approve(sorted(survivors))
    request = records.write(
        survived=[place in survivors for place in everybody], session=[primitives.session_of(members)]
    )
    ask(records.UNMASK, dict.fromkeys(survivors, request), take_shares)
    require(len(shares))
    primitives.add_masks(total, _remaining_masks(members, boxes, survivors, shares, needed))
    if total[-1]:
        raise VoidSumError("the masks of the secure sum did not cancel, so some client's share was wrong")
    return total, sorted(survivors)


def _remaining_masks(
    members: Sequence[Member],
    began: Iterable[int],
    survivors: set[int],
    shares: Mapping[int, list[bytes]],
    needed: int,
) -> list[tuple[bytes, bool]]:
    """The seeds and signs of the masks that are still in the sum, from the `needed` shares of each."""
    masks: list[tuple[bytes, bool]] = []
    for place in began:
        parts = [(holder + 1, shares[holder][place]) for holder in sorted(shares)[:needed]]
        seed = Shamir.combine(parts, False)
        if place in survivors:
            masks.append((seed, False))
        else:  # The masks that it would have added cancel those that its peers did add.
            key = primitives.private_key(seed)
            masks += [(primitives.agree(key, members[peer].mask_key), place < peer) for peer in survivors]
    return masks


def _sized(parts: list[bytes], sizes: Sequence[int]) -> list[bytes]:
    if list(map(len, parts)) != sizes:
        raise MalformedError("its shares do not fit the cohort")
    return parts

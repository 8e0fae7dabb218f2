"""The client's half. Between two steps everything is in the node's state, as Flower's runtime requires."""

import secrets
from typing import Any

import numpy as np
import torch
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedtide_proto.errors import MalformedError, MismatchError
from fedtide_proto.messages.training import write_tensors
from fedtide_proto.secure_aggregation import primitives, records
from fedtide_proto.secure_aggregation.encoding import Summand, Weight, encode
from fedtide_proto.secure_aggregation.primitives import SEED_BYTES, Member, threshold
from fedtide_proto.wire.tls import Identity

_SECRETS = "secure-secrets"
_SUMMAND = "secure-summand"


class Participant:
    """It answers each step of a sum once and in order, so the server never has two answers to compare."""

    def __init__(self, id: str, state: RecordDict, smallest: int, identity: Identity | None = None) -> None:
        """`smallest` is the fewest clients that a sum may have. With an `identity`, keys must be signed."""
        self._id = id
        self._state = state
        self._smallest = smallest
        self._identity = identity

    def advertise(self, summand: Summand) -> RecordDict:
        """Begin a sum, and abandon any earlier one."""
        cipher_seed, mask_seed, own_seed = (secrets.token_bytes(SEED_BYTES) for _ in range(3))
        self._state[_SECRETS] = ConfigRecord(
            {
                "next": records.SHARE,
                "cipher_seed": cipher_seed,
                "mask_seed": mask_seed,
                "own_seed": own_seed,
                "names": list(summand.metrics),
                "values": [float(value) for value in summand.metrics.values()],
            }
        )
        self._state[_SUMMAND] = ArrayRecord(
            {"delta": Array(summand.delta), "buffers": Array(summand.buffers)}
        )
        member = Member(
            self._id.encode(), primitives.public_key(cipher_seed), primitives.public_key(mask_seed)
        )
        member = primitives.signed(member, self._identity) if self._identity else member
        return records.write_members([member], metrics=list(summand.metrics))

    def share(self, request: RecordDict) -> RecordDict:
        own, members = self._secrets(records.SHARE), records.read_members(request)
        keys = (
            self._id.encode(),
            primitives.public_key(own["cipher_seed"]),
            primitives.public_key(own["mask_seed"]),
        )
        places = [place for place, member in enumerate(members) if member[:3] == keys]
        distinct = {part for member in members for part in member[:3]}
        if not places or len(distinct) != 3 * len(members):
            raise MalformedError("the server's list of keys lacks this client's, or repeats one")
        [place], needed = places, threshold(len(members), self._smallest)
        self._require(len(members), needed)
        if self._identity:
            for member in members[:place] + members[place + 1 :]:
                primitives.check_signature(member, self._identity.authority)

        session, cipher_key = primitives.session_of(members), primitives.private_key(own["cipher_seed"])
        agreed = [primitives.agree(cipher_key, member.cipher_key) for member in members]
        own_shares, mask_shares = (
            Shamir.split(needed, len(members), own[s], False) for s in ("own_seed", "mask_seed")
        )
        boxes = [
            primitives.seal(secret, session, place, first + second)
            for secret, (_, first), (_, second) in zip(agreed, own_shares, mask_shares, strict=True)
        ]
        mask_keys = [member.mask_key for member in members]
        own |= {
            "session": session,
            "place": place,
            "needed": needed,
            "agreed": agreed,
            "mask_keys": mask_keys,
        }
        self._state[_SECRETS] = ConfigRecord(own | {"next": records.MASK})
        return records.write(boxes=boxes)

    def mask(self, request: RecordDict) -> RecordDict:
        own, boxes = self._secrets(records.MASK), records.read(request, "boxes", bytes)
        weight, names = Weight(*records.read(request, "weight", float)), records.read(request, "metrics", str)
        if (
            len(boxes) != len(own["agreed"])
            or not boxes[own["place"]]
            or not 0 < min(weight) <= max(weight) <= 1
        ):
            raise MalformedError("the server's shares or weights do not fit the sum")
        try:
            # A peer that dropped out before it shared has an empty box, and gets no mask.
            shares = [
                box and primitives.unseal(secret, own["session"], sender, box)
                for sender, (secret, box) in enumerate(zip(own["agreed"], boxes, strict=True))
            ]
        except InvalidTag:
            raise MalformedError("a peer's shares are damaged, or belong to another sum") from None
        self._require(sum(map(bool, shares)), own["needed"])

        still_needed = {key: own[key] for key in ("session", "place", "needed")}
        self._state[_SECRETS] = ConfigRecord({"next": records.UNMASK, "shares": shares, **still_needed})
        kept = self._state.pop(_SUMMAND)
        assert isinstance(kept, ArrayRecord)
        metrics = dict(zip(own["names"], own["values"], strict=True))
        words = encode(Summand(kept["delta"].numpy(), kept["buffers"].numpy(), metrics), weight, names)
        mask_key = primitives.private_key(own["mask_seed"])
        pairwise = [
            (primitives.agree(mask_key, key), own["place"] < peer)
            for peer, key in enumerate(own["mask_keys"])
            if shares[peer] and peer != own["place"]
        ]
        primitives.add_masks(words, [(own["own_seed"], True), *pairwise])
        return RecordDict({"arrays": write_tensors({"masked": torch.from_numpy(words)})})

    def unmask(self, request: RecordDict) -> RecordDict:
        own, survived = self._secrets(records.UNMASK), records.read(request, "survived", bool)
        shares = own["shares"]
        if records.read(request, "session", bytes) != [own["session"]] or len(survived) != len(shares):
            raise MalformedError("the request belongs to another sum")
        del self._state[_SECRETS]
        if not survived[own["place"]] or (np.array(survived) > np.array(list(map(bool, shares)))).any():
            raise MalformedError("the server's survivors lack this client, or include one that never shared")
        self._require(sum(survived), own["needed"])
        chosen = [
            both[:SEED_BYTES] if alive else both[SEED_BYTES:]
            for both, alive in zip(shares, survived, strict=True)
        ]
        return records.write(shares=chosen)

    def _secrets(self, step: str) -> dict[str, Any]:
        own = self._state.get(_SECRETS)
        if own is None or own["next"] != step:
            raise MalformedError(f"no sum of this client's is at the step {step}")
        return dict(own.items())

    @staticmethod
    def _require(clients: int, needed: int) -> None:
        if clients < needed:
            raise MismatchError(f"It joins no sum of {clients} clients, as it needs {needed}.")

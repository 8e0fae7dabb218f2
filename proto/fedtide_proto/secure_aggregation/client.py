"""The client's half. Between two steps everything is in the node's state, as Flower's runtime requires."""

import secrets
from typing import Any

import torch
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from flwr.app import ConfigRecord, RecordDict

from fedtide_proto import secret_randomness
from fedtide_proto.errors import MalformedError, MismatchError
from fedtide_proto.messages.training import write_tensors
from fedtide_proto.secure_aggregation import primitives, records, summands
from fedtide_proto.secure_aggregation.encoding import encode
from fedtide_proto.secure_aggregation.primitives import SEED_BYTES, Member
from fedtide_proto.wire.tls import Identity

_SECRETS = "secure-secrets"


class Participant:
    """It answers each step of a sum once and in order, so the server never has two answers to compare."""

    def __init__(self, id: str, state: RecordDict, identity: Identity | None = None) -> None:
        """With an `identity`, it signs its keys and requires its peers to sign theirs."""
        self._id = id
        self._state = state
        self._identity = identity

    def advertise(self, reply: RecordDict, smallest: int) -> RecordDict:
        """The reply with public keys in place of its summand, for a sum of at least `smallest` clients."""
        names = sorted(summands.read_summand(reply).metrics)
        self._state.update({name: reply[name] for name in summands.RECORDS})
        own: dict[str, Any] = {
            name: secrets.token_bytes(SEED_BYTES) for name in ("cipher_seed", "mask_seed", "own_seed")
        }
        self._save_secrets(records.SHARE, **own, smallest=smallest)
        member = primitives.signed(self._member(own), self._identity) if self._identity else self._member(own)
        rest = {name: record for name, record in reply.items() if name not in summands.RECORDS}
        return RecordDict({**rest, **records.write_members([member], metrics=names, smallest=[smallest])})

    def share(self, request: RecordDict) -> RecordDict:
        own, members = self._secrets(records.SHARE), records.read_members(request)
        keys, mine = [member[:3] for member in members], self._member(own)[:3]
        if mine not in keys or len({part for member in keys for part in member}) != 3 * len(keys):
            raise MalformedError("the server's list of keys lacks this client's, or repeats one")
        # Its seeds take `needed` shares, so peers that accept a smaller sum cannot open one that it is in.
        place, needed = keys.index(mine), primitives.threshold(len(members), own["smallest"])
        _require(len(members), needed)
        if self._identity:
            for member in members[:place] + members[place + 1 :]:
                primitives.check_signature(member, self._identity.authority)

        session, cipher_key = primitives.session_of(members), primitives.private_key(own["cipher_seed"])
        agreed = [primitives.agree(cipher_key, member.cipher_key) for member in members]
        splits = (Shamir.split(needed, len(members), own[seed], False) for seed in ("own_seed", "mask_seed"))
        boxes = [
            primitives.seal(secret, session, place, first + second)
            for secret, (_, first), (_, second) in zip(agreed, *splits, strict=True)
        ]
        mask_keys = [member.mask_key for member in members]
        self._save_secrets(
            records.MASK,
            **own,
            session=session,
            place=place,
            needed=needed,
            agreed=agreed,
            mask_keys=mask_keys,
        )
        return records.write(boxes=boxes)

    def mask(self, request: RecordDict) -> RecordDict:
        own, boxes = self._secrets(records.MASK), records.read(request, "boxes", bytes)
        [weight], names = records.read(request, "weight", float), records.read(request, "metrics", str)
        if len(boxes) != len(own["agreed"]) or not boxes[own["place"]] or not 0 < weight <= 1:
            raise MalformedError("the server's shares or weights do not fit the sum")
        try:
            # A peer that dropped out before it shared has an empty box, and gets no mask.
            shares = [
                box and primitives.unseal(secret, own["session"], sender, box)
                for sender, (secret, box) in enumerate(zip(own["agreed"], boxes, strict=True))
            ]
        except InvalidTag:
            raise MalformedError("a peer's shares are damaged, or belong to another sum") from None
        _require(sum(map(bool, shares)), own["needed"])

        self._save_secrets(
            records.UNMASK, shares=shares, **{key: own[key] for key in ("session", "place", "needed")}
        )
        kept = RecordDict({name: self._state.pop(name) for name in summands.RECORDS})
        if records.read(request, "secret_weight", bool) == [True]:
            weight *= float(secret_randomness.uniform(1))
        words = encode(summands.read_summand(kept), weight, names)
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
        if records.read(request, "session", bytes) != [own["session"]] or len(survived) != len(own["shares"]):
            raise MalformedError("the request belongs to another sum")
        del self._state[_SECRETS]
        peers = list(zip(own["shares"], survived, strict=True))
        if not survived[own["place"]] or any(alive and not both for both, alive in peers):
            raise MalformedError("the server's survivors lack this client, or include one that never shared")
        _require(sum(survived), own["needed"])
        return records.write(
            shares=[both[:SEED_BYTES] if alive else both[SEED_BYTES:] for both, alive in peers]
        )

    def _member(self, own: dict[str, Any]) -> Member:
        keys = primitives.public_key(own["cipher_seed"]), primitives.public_key(own["mask_seed"])
        return Member(self._id.encode(), *keys)

    def _save_secrets(self, next_step: str, **values: Any) -> None:
        self._state[_SECRETS] = ConfigRecord(values | {"next": next_step})

    def _secrets(self, step: str) -> dict[str, Any]:
        own = self._state.get(_SECRETS)
        if own is None or own["next"] != step:
            raise MalformedError(f"no sum of this client's is at the step {step}")
        return dict(own.items())


def _require(clients: int, needed: int) -> None:
    if clients < needed:
        raise MismatchError(f"It joins no sum of {clients} clients, as it needs {needed}.")

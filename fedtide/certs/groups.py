"""Which clients share a certificate, and what its folder is called."""

import hashlib
import re
import unicodedata
from collections.abc import Container, Sequence
from dataclasses import dataclass

from fedtide.experiment.ids import parse_ids, split_ids
from fedtide.experiment.schema import valid_id
from fedtide_proto.errors import InputError
from fedtide_proto.wire import limits
from fedtide_proto.wire.tls import client_name

_NAME_LENGTH = 40
_WINDOWS_DEVICES = re.compile(r"con|prn|aux|nul|(com|lpt)\d", re.IGNORECASE)


@dataclass(frozen=True)
class ClientGroup:
    label: str
    ids: Sequence[str]
    block: bool = False
    """One of the numbered parts into which a roster is split."""

    def __post_init__(self) -> None:
        size = len(client_name(self.ids).value)
        if size > limits.CERTIFICATE_BYTES:
            raise InputError(
                f"{len(self.ids):,} ids take {size:,} bytes, over the {limits.CERTIFICATE_BYTES:,} that "
                "one certificate holds. Spread them over more processes."
            )

    def folder_name(self, taken: Container[str]) -> str:
        """The label, made safe for every file system and different from the `folded` names in `taken`."""
        label = self.label.replace(",", "+")
        name = re.sub(r"[^\w+-]+", "_", label).lstrip("-")[:_NAME_LENGTH]
        if name == label and folded(name) not in taken and not _WINDOWS_DEVICES.fullmatch(name):
            return name
        return f"{name}-{hashlib.sha256(','.join(self.ids).encode()).hexdigest()[:8]}"


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def choose_groups(
    roster: Sequence[str] | None, singles: str | None, shared: Sequence[str], processes: int | None
) -> list[ClientGroup]:
    def read(text: str, flag: str) -> list[str]:
        return parse_ids(text, roster, flag) if roster else new_ids(text, flag)

    groups = [ClientGroup(text.replace(" ", ""), read(text, "--process")) for text in shared]
    default = [] if groups else roster
    ids = default if singles is None else read(singles, "--id")
    if ids is None:
        raise InputError(
            "Name the clients: give an experiment file, or --id 0-9, or --process oslo,lyon. If all sites "
            "will send requests to sign, give `fedtide certs init` only --host."
        )
    if processes is None:
        return groups + [ClientGroup(id, [id]) for id in ids]
    if processes > len(ids):
        raise InputError(
            f"--processes {processes} is above the {len(ids)} clients to divide among them. Lower it."
        )
    for n in range(processes):
        block = ids[n * len(ids) // processes : (n + 1) * len(ids) // processes]
        groups.append(ClientGroup(f"process-{n + 1}", block, block=True))
    return groups


def new_ids(text: str, where: str) -> list[str]:
    """Without a roster, two numbers and a dash are a range, and anything else is a name."""
    try:
        return [valid_id(id) for id in split_ids(text, where)]
    except ValueError as rule:
        raise InputError(f"{where}: {text!r:.200} does not name clients: {rule}.") from None

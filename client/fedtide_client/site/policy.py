"""What a site decides for itself, whatever the server says."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedtide_client.site.folder import ACCOUNTS, SiteFolder
from fedtide_proto.errors import MismatchError
from fedtide_proto.messages.privacy import Terms
from fedtide_proto.wire.tls import Identity


@dataclass(frozen=True)
class SitePolicy:
    terms: Terms = field(default_factory=Terms)
    """The least that it accepts."""
    folder: SiteFolder | None = None
    identity: Identity | None = None
    accounts: Path | None = None
    """A folder for its privacy accounts, in place of the one in `folder`."""
    other_accounts: Sequence[Path] = ()
    """Folders in which it may have kept accounts before. What they hold counts too."""
    account_name: str | None = None
    """Stands for the client's id, where that is not the site's own choice."""
    personal: Sequence[str] = ()
    """Patterns for the tensors that it never sends."""

    def accounts_folder(self) -> Path:
        if self.accounts:
            return self.accounts
        if self.folder is None:
            raise MismatchError("It has no folder for its privacy account.")
        return self.folder.part(ACCOUNTS)

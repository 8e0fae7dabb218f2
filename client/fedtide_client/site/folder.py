"""A site's folder, which does not depend on where an experiment file lies."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote

from platformdirs import user_state_path

ACCOUNTS = "privacy-accounts"
OWNER_ONLY = 0o700


@dataclass(frozen=True)
class SiteFolder:
    """It has a part for each kind of thing that a site keeps. For `simulate` and `run` it is the run's."""

    path: Path

    @classmethod
    def at(cls, path: str | Path | None) -> Self:
        """Without a `path`, it is in the user's state directory."""
        return cls(Path(path).expanduser().absolute() if path else user_state_path("fedtide", False) / "site")

    @property
    def is_run(self) -> bool:
        return (self.path / "run.json").exists()

    def part(self, name: str) -> Path:
        """Return a folder inside it that only its owner can read, and create both if need be."""
        self.path.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
        if not any(self.path.iterdir()):  # A folder with other things in it keeps its permissions.
            with suppress(PermissionError):  # So does a volume that belongs to somebody else.
                self.path.chmod(OWNER_ONLY)
        (self.path / name).mkdir(OWNER_ONLY, exist_ok=True)
        return self.path / name


def file_name(client: str) -> str:
    """Name a client's files, without a suffix. Any id gives a safe name of its own."""
    # The hash tells apart ids that differ only in case, or only far from their start.
    return f"{quote(client, safe='')[:100]}-{hashlib.sha256(client.encode()).hexdigest()[:8]}"

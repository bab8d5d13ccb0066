"""Settings, from the environment."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from ragtune.errors import InputError


@dataclass(frozen=True)
class Settings:
    home: Path
    database_url: str | None = None
    """None is SQLite in `home`."""
    broker_url: str | None = None
    """None is a folder in `home`."""
    lease_seconds: float = 15.0
    """How long a silent board keeps its round, and counts as online."""

    @classmethod
    def from_environment(cls) -> Settings:
        shared = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
        lease = os.environ.get("RAGTUNE_LEASE_SECONDS") or str(cls.lease_seconds)
        if not lease.replace(".", "", 1).isdecimal() or not 1 <= float(lease) <= 3600:
            raise InputError(f"RAGTUNE_LEASE_SECONDS must be a number from 1 to 3600, not {lease!r}")
        return cls(
            home=Path(os.environ.get("RAGTUNE_HOME") or shared / "ragtune").expanduser().absolute(),
            database_url=os.environ.get("RAGTUNE_DATABASE_URL") or None,
            broker_url=os.environ.get("RAGTUNE_BROKER_URL") or None,
            lease_seconds=float(lease),
        )

    def to_environment(self) -> dict[str, str]:
        return {
            "RAGTUNE_HOME": str(self.home),
            "RAGTUNE_DATABASE_URL": self.database_url or "",
            "RAGTUNE_BROKER_URL": self.broker_url or "",
            "RAGTUNE_LEASE_SECONDS": str(self.lease_seconds),
        }

    def folder(self, name: str = "") -> Path:
        """A folder in the home, made if it is missing."""
        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.home / name).mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot keep data in {self.home}: {error.strerror}; set RAGTUNE_HOME") from None
        return self.home / name

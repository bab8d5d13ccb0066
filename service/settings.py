"""Settings, from the environment. Each field is the variable of its name, after `RAGTUNE_`."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, fields
from pathlib import Path

from ragtune.errors import InputError


@dataclass(frozen=True)
class Settings:
    home: Path
    database_url: str | None = field(default=None, repr=False)
    """None is SQLite in `home`."""
    broker_url: str | None = field(default=None, repr=False)
    """None is a folder in `home`."""
    lease_seconds: float = 15.0
    """How long a silent board keeps its round, and counts as online."""
    board_broker_url: str | None = None
    """Redis as boards reach it, if that differs from `broker_url`."""
    ca_file: str | None = None
    """A private CA, by which Redis is checked."""
    rate_limit: float = 200.0
    """Requests a second, for each token."""
    max_drift: float = 0.3
    quarantine_seconds: float = 600.0

    @classmethod
    def from_environment(cls) -> Settings:
        shared = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
        return cls(
            home=Path(_text("home") or shared / "ragtune").expanduser().absolute(),
            database_url=_text("database_url"),
            broker_url=_text("broker_url"),
            lease_seconds=_number("lease_seconds", 1, 3600),
            board_broker_url=_text("board_broker_url"),
            ca_file=_text("ca_file"),
            rate_limit=_number("rate_limit", 1, 1_000_000),
            max_drift=_number("max_drift", 0.01, 1000),
            quarantine_seconds=_number("quarantine_seconds", 1, 100_000_000),
        )

    def to_environment(self) -> dict[str, str]:
        return {_variable(one.name): str(getattr(self, one.name) or "") for one in fields(self)}

    def folder(self, name: str = "") -> Path:
        """A folder in the home, made if it is missing."""
        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.home / name).mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot keep data in {self.home}: {error.strerror}; set RAGTUNE_HOME") from None
        return self.home / name


def _variable(name: str) -> str:
    return f"RAGTUNE_{name.upper()}"


def _text(name: str) -> str | None:
    return os.environ.get(_variable(name)) or None


def _number(name: str, least: float, most: int) -> float:
    text = _text(name) or str(getattr(Settings, name))
    if not text.replace(".", "", 1).isdecimal() or not least <= float(text) <= most:
        raise InputError(f"{_variable(name)} must be a number from {least} to {most}, not {text!r}")
    return float(text)

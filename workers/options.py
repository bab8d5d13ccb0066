"""What a worker was asked to be. `ragtune worker` passes its options on as these arguments."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ragtune.errors import InputError


@dataclass(frozen=True)
class Options:
    server: str
    backend: str
    name: str | None
    cores: list[str]
    no_build: bool
    build_only: bool
    emulate: str | None
    part: str | None
    as_json: bool

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Self:
        parser = argparse.ArgumentParser(prog="ragtune worker")
        parser.add_argument("--server", required=True)
        parser.add_argument("--backend", default="cpu")
        parser.add_argument("--name")
        parser.add_argument("--cores", action="append", default=[])
        parser.add_argument("--no-build", action="store_true")
        parser.add_argument("--build-only", action="store_true")
        parser.add_argument("--emulate")
        parser.add_argument("--part")
        parser.add_argument("--json", dest="as_json", action="store_true")
        return cls(**vars(parser.parse_args(arguments)))

    def __post_init__(self) -> None:
        if self.build_only and (self.no_build or self.emulate is not None):
            raise InputError(f"--build-only times nothing, so it cannot go with {list(self.for_the_device())[1]}")

    @property
    def device(self) -> str:
        """Such as `cpu`, `cuda:1` or `fpga:xc7z010`."""
        return self.backend if self.part is None else f"{self.backend}:{self.part}"

    def for_the_device(self) -> dict[str, str | bool]:
        """The options given that only some back ends take."""
        values = {"--build-only": self.build_only, "--no-build": self.no_build}
        given = values | {"--emulate": self.emulate, "--part": self.part}
        return {option: value for option, value in given.items() if value is not None and value is not False}

    def shared_arguments(self) -> list[str]:
        """What the boards of one machine have in common."""
        own = [option if value is True else f"{option}={value}" for option, value in self.for_the_device().items()]
        return [f"--server={self.server}", f"--backend={self.backend}", *own]

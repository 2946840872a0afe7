"""What a command has to say."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Outcome:
    """`data` is printed in the place of `text` under --json. A `failure` makes the exit status 1."""

    text: str
    data: Any
    failure: str | None = None

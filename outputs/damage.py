"""What `verify` finds."""

from dataclasses import dataclass, field
from typing import NamedTuple

REPLACED = "replaced by another job"


class Damage(NamedTuple):
    key: str
    path: str
    problem: str


@dataclass
class Audit:
    checked: int = 0
    damaged: list[Damage] = field(default_factory=list)
    replaced: int = 0
    """How many of the damaged now belong to another job. Repair leaves those alone."""
    reopened: int = 0

    def add(self, other: "Audit") -> None:
        self.checked += other.checked
        self.damaged += other.damaged
        self.replaced += other.replaced
        self.reopened += other.reopened

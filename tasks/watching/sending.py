"""Giving a new process the globals that a script has changed in a module since its import.

A plain loop would see `config.MODE = "strict"`. A child that imports `config` afresh would not.
"""

import contextlib
import pickle
import sys
from typing import NamedTuple

from ..contract.task import Task
from .dependencies import as_imported, dependencies_of

_MOST_BYTES = 64 << 20


class SentValue(NamedTuple):
    name: str
    digest: str
    pickled: bytes


class _Bounded(bytearray):
    def write(self, some: bytes) -> None:
        self.extend(some)
        if len(self) > _MOST_BYTES:
            raise OverflowError


def values_to_send(kind: type[Task]) -> list[SentValue]:
    reach, sent = dependencies_of(kind).reach, []
    for name, (module, variable) in reach.places.items() if reach else ():
        # A script's own globals go with its functions.
        if reach and module != "__main__" and module in sys.modules:
            with contextlib.suppress(Exception):  # What does not pickle is made anew there.
                pickle.dump(vars(sys.modules[module])[variable], pickled := _Bounded())
                sent.append(SentValue(name, reach.values[name], bytes(pickled)))
    return sent


def take_values(kind: type[Task], sent: list[SentValue]) -> None:
    reach = as_imported(kind).reach
    for name, digest, pickled in sent:
        if reach and name in reach.places and reach.values[name] != digest:
            module, variable = reach.places[name]
            with contextlib.suppress(Exception):
                setattr(sys.modules[module], variable, pickle.loads(pickled))
                as_imported.cache_clear()

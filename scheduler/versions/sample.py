"""Drawing a sample of an input: the records whose keys have the smallest hashes under a seed."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ...db import Ledger, scans
from ...tasks import Record, Source
from ...tasks.contract.records import PlainRecords, Unread
from ..diff.numbering import choose_prefix
from ..job_spec import JobSpec
from ..scan.reading import InputReader

_RECORDS_AT_ONCE = 1024


class Drawn(NamedTuple):
    record: Record
    source: Source
    position: int


class Sample(NamedTuple):
    rows: list[Drawn]
    """In the input's order."""
    total: int


def draw(ledger: Ledger, spec: JobSpec, size: int, seed: int, ids: Sequence[str] = ()) -> Sample:
    """A row stays in it when others come and go. Of rows with one id, the first counts."""
    sources, wanted = InputReader.of(spec).sources, set(ids)
    size = len(wanted) or size
    best: dict[str, tuple[int, int, Drawn]] = {}
    bar, total, prefixes = np.iinfo(np.uint64).max, 0, []
    for name, source in sources.items():
        root = str(source.output or spec.task.output_folder())
        root_id = ledger.read(scans.root_ids).get(root)
        prefixes.append(ledger.read(choose_prefix, root_id, name, None, sources, (), prefixes))
        position = 0
        for group in _groups(source, prefixes[-1]):
            keys = group.keys if isinstance(group, PlainRecords) else [each.key for each in group]
            hashed = (xxhash.xxh3_64_intdigest(k.encode(errors="replace"), seed) for k in keys)
            ranks = np.fromiter(hashed, np.uint64, len(keys))
            may_enter = [key in wanted for key in keys] if wanted else ranks <= bar
            for at in np.flatnonzero(may_enter).tolist():
                drawn = Drawn(_record_at(group, at), source, position + at)
                best.setdefault(keys[at], (int(ranks[at]), total + position + at, drawn))
            if len(best) > size:
                best = dict(sorted(best.items(), key=lambda item: item[1][0])[:size])
                bar = max(rank for rank, _, _ in best.values())
            position += len(keys)
        total += position
    return Sample([drawn for _, _, drawn in sorted(best.values(), key=lambda each: each[1])], total)


def _groups(source: Source, prefix: str) -> Iterator[PlainRecords | list[Record]]:
    some: list[Record] = []
    for item in _read(source):
        if some and (isinstance(item, PlainRecords) or len(some) == _RECORDS_AT_ONCE):
            yield some
            some = []
        if isinstance(item, PlainRecords):
            yield item
        elif isinstance(item, Record):
            some.append(_with_text_key(item, prefix if source.numbered else ""))
    yield some


def _read(source: Source) -> Iterator[Any]:
    for item in (source.read_many or source.read)():
        yield from item.read() if isinstance(item, Unread) else [item]


def _with_text_key(record: Record, prefix: str) -> Record:
    """A row without an id gets the key that a scan would give it."""
    if type(record.key) is str:
        return record
    outputs = record.outputs and [prefix + path for path in record.outputs]
    return dataclasses.replace(record, key=f"{prefix}{record.key}", outputs=outputs)


def _record_at(group: PlainRecords | list[Record], at: int) -> Record:
    if isinstance(group, PlainRecords):
        return Record(group.keys[at], group.data[at], line=group.lines[at])
    return group[at]

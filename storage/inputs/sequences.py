"""FASTA and FASTQ. Each record is read as its line number, its sequence and its name."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...common.errors import InputError

Read = tuple[int, str, str]


def read_fasta(lines: Iterable[str], path: Path) -> Iterator[Read]:
    name, start, pieces = None, 0, []
    for line, text in enumerate(itertools.chain(lines, [">"]), 1):
        text = text.strip()
        if text.startswith(">"):
            if name is not None:
                yield start, "".join(pieces), name
            name, start, pieces = text[1:].strip(), line, []
        elif text and not text.startswith(";"):
            if name is None:
                raise InputError(f'{path}, line {line}: FASTA must begin with a ">name" line.')
            pieces.append("".join(text.split()))


def read_fastq(lines: Iterable[str], path: Path) -> Iterator[Read]:
    """Quality lines may begin with @ or +, so only their length tells where a record ends."""
    numbered = ((line, text.strip()) for line, text in enumerate(lines, 1) if text.strip())
    for start, title in numbered:
        pieces, qualities, has_plus = [], 0, False
        for _, text in numbered:
            if has_plus := text.startswith("+"):
                break
            pieces.append(text)
        sequence = "".join(pieces)
        while qualities < len(sequence) and (found := next(numbered, None)):
            qualities += len(found[1])
        if not (title.startswith("@") and has_plus and qualities == len(sequence)):
            raise InputError(
                f'{path}, line {start}: a FASTQ record needs an "@name" line, bases, a "+" line '
                "and one quality for each base. Mend the file, or copy it again."
            )
        yield start, sequence, title[1:].strip()

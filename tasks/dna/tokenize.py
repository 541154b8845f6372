"""The task."""

import collections
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from ...storage.inputs.columns import Stretch
from ...storage.inputs.compression import uncompressed_name
from ...storage.inputs.remarks import collecting
from ...storage.inputs.tables import cell_text, suffix_of, why_not_text
from ...storage.paths import is_clutter, require_file, require_folder
from .. import Artifact, Column, InputError, Note, Outcome, Preprocessor, Record, Revision, Row
from ..reading import ReadsTables
from .kmers import DnaTokenizer

_SPLITS = ("dev", "test", "train")
_CHUNK_BASES = 100_000  # Its arrays then stay in the processor's cache.
_BYTES_PER_BASE = 0.85
_OVERLAPPING = (
    "rows that look like overlapping k-mers, as DNABERT takes them "
    "(each is tokenized apart; join them into plain sequences)"
)


class DnaTokenize(ReadsTables):
    """Save the token ids of each table of DNA sequences as a JSON list."""

    queue = "cpu"
    batch_size = 1

    data_dir: Path | None = None
    """Holds <group>/<task>/{train,dev,test}.csv. Each gets a <split>_NT.json beside it."""
    input: tuple[Path, ...] = ()
    """Tables, FASTA or FASTQ files to read, in place of --data-dir."""
    output: Path | None = None
    """The folder to write to; or, for one input, a .json file."""
    only_positive: bool = False
    """Keep only the rows whose label is 1, in <split>_NT_only_POS.json."""
    tokenizer: Preprocessor = "InstaDeepAI/nucleotide-transformer-500m-human-ref"
    """A hub name or a folder. No weights are needed."""
    revision: Revision = None
    keep_case: bool = False
    """Leave soft-masked bases in lower case, where each run of them becomes one <unk>."""
    text_column: str = "sequence"
    """The column of sequences."""
    label_column: str = "label"
    """The column that --only-positive reads."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.data_dir) == bool(self.input):
            raise InputError("Give either --data-dir FOLDER, or --input FILE... and --output.")
        if self.input and not self.output:
            raise InputError("--input needs --output: a folder, or for one input a .json file.")
        if self._names_a_file and (len(self.input) != 1 or self.output in self.input):
            raise InputError("An --output that ends in .json takes one --input, other than itself.")
        return self

    @property
    def _names_a_file(self) -> bool:
        return bool(self.output and self.output.suffix == ".json")

    def output_folder(self) -> Path:
        folder = self.output or self.data_dir or Path()
        return folder.parent if self._names_a_file else folder

    def records(self) -> Iterator[Record]:
        ending = "_NT_only_POS.json" if self.only_positive else "_NT.json"
        # The table is the record, so another way to read it makes another record.
        reading = [self.columns, self.quotes] if self.columns or self.quotes != "auto" else None
        for name, file in self._tables():
            stem = uncompressed_name(name).rpartition(".")[0] if suffix_of(file) else name
            output = self.output.name if self.output and self._names_a_file else stem + ending
            yield Record(name, reading, [output], weight=file.stat().st_size, files=[file])

    def _tables(self) -> list[tuple[str, Path]]:
        if not self.data_dir:
            return [named for path in sorted(self.input) for named in self._tables_in(path)]
        require_folder(self.data_dir, "--data-dir")
        names = {f"{split}.csv" for split in _SPLITS}
        tables = [
            ("/".join(file.parts[-3:]), file)
            for file in sorted(self.data_dir.glob("*/*/*"))
            if uncompressed_name(file.name) in names
            if not any(map(is_clutter, file.parts[-3:])) and file.is_file()
        ]
        if not tables:
            raise InputError(
                f"{self.data_dir} holds no <group>/<task>/train.csv, dev.csv or test.csv. "
                "Check --data-dir, or name tables with --input."
            )
        return tables

    def _tables_in(self, path: Path) -> list[tuple[str, Path]]:
        if path.is_file():
            return [(path.name, path)]
        table = self.opener().open(path)
        for file in table.files or [path]:
            require_file(file, "--input")
        if self._names_a_file and len(table.files) > 1:
            raise InputError(f"{path} holds several tables. Name a folder as --output.")
        return [(file.relative_to(table.path).as_posix(), file) for file in table.files]

    def load_key(self) -> Any:
        return None

    def load(self) -> DnaTokenizer:
        return DnaTokenizer(Path(self.tokenizer))

    def process(self, model: DnaTokenizer, batch: list[Record], /) -> Iterator[Outcome]:
        for record in batch:
            counts: collections.Counter[str] = collections.Counter()
            assert record.outputs
            yield Artifact(record, record.outputs[0], self._json(model, record.path, counts))
            yield from (Note(record, text, count) for text, count in counts.items() if count)

    def _json(
        self, model: DnaTokenizer, file: Path, counts: collections.Counter[str]
    ) -> Iterator[bytes]:
        yield b"["
        for number, chunk in enumerate(self._chunks(file, counts)):
            if " " in (joined := "".join(chunk)):
                counts[_OVERLAPPING] += sum(map(_has_overlapping_kmers, chunk))
            if not self.keep_case and joined.upper() != joined:
                upper = [sequence.upper() for sequence in chunk]
                changed = sum(map(str.__ne__, chunk, upper))
                counts["rows upper-cased (--keep-case turns that off)"] += changed
                chunk = upper
            encoded = model.encode(chunk)
            counts["rows with <unk>"] += encoded.with_unknown
            counts[f"rows over the model's {model.max_tokens:,} tokens"] += encoded.too_long
            yield b", " + encoded.json if number else encoded.json
        yield b"]"

    @property
    def _text(self) -> Column:
        return Column(self.text_column, "--text-column")

    def _chunks(self, file: Path, counts: collections.Counter[str]) -> Iterator[list[str]]:
        table, columns = self.table_file(file), [self._text]
        if self.only_positive:
            columns.append(Column(self.label_column, "--label-column"))
        items = table.stretches(columns)
        with collecting(remarks := set()):
            if self.only_positive and not table.has_columns(columns):
                raise InputError(f"{file} has no column of labels. Leave out --only-positive")
            first = list(itertools.islice(items, 1))
        counts.update(remarks)
        chunk, bases = [], 0
        for item in itertools.chain(first, items):
            sequences = (
                self._of_stretch(item, file)
                if isinstance(item, Stretch)
                else self._of_row(item, file)
            )
            chunk += sequences
            bases += sum(map(len, sequences)) + len(sequences)
            if bases >= _CHUNK_BASES:
                yield chunk
                chunk, bases = [], 0
        if chunk:
            yield chunk

    def _of_stretch(self, stretch: Stretch, file: Path) -> list[str]:
        if not self.only_positive:
            return stretch.columns[0]
        rows = enumerate(zip(*stretch.columns, strict=True), stretch.first_line)
        return [sequence for line, (sequence, label) in rows if _is_positive(label, line, file)]

    def _of_row(self, row: Row, file: Path) -> list[str]:
        if problem := row.problem or why_not_text(row.values[0], self._text):
            raise InputError(f"{file}, line {row.line}: {problem}")
        if self.only_positive and not _is_positive(row.values[1], row.line, file):
            return []
        return [cell_text(row.values[0]) or ""]

    def fits(self, model: DnaTokenizer, record: Record, file: Path, /) -> bool:
        """Tokenizing is as quick as parsing the file would be, so the whole of it is compared."""
        with file.open("rb") as theirs:
            ours = self._json(model, record.path, collections.Counter())
            return all(theirs.read(len(chunk)) == chunk for chunk in ours) and not theirs.read(1)

    def expected_bytes(self, record: Record, /) -> int | None:
        return int(record.weight * _BYTES_PER_BASE)


def _has_overlapping_kmers(sequence: str) -> bool:
    kmers = sequence.split(maxsplit=8)[:8]
    overlaps = (a[1:] == b[:-1] and len(a) > 2 for a, b in itertools.pairwise(kmers))
    return len(kmers) > 2 and all(overlaps)


def _is_positive(label: Any, line: int | None, file: Path) -> bool:
    if label in ("0", "1"):
        return label == "1"
    text = str(label).strip().lower().replace(",", ".")
    try:
        return float({"true": 1, "false": 0, "": 0, "none": 0, "na": 0}.get(text, text)) == 1
    except ValueError:
        raise InputError(
            f'{file}, line {line}: the label "{label}" is not a number. '
            "Write 1 for positive rows, or name another column with --label-column"
        ) from None

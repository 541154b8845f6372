"""translate."""

import difflib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from ...storage.formats.tables import is_table_name, packed_as_named, table_bytes
from ...storage.inputs.compression import open_bytes
from ...storage.inputs.remarks import remark
from ...storage.inputs.table import Table
from ...storage.inputs.tables import EveryLine, TableFile, cell_text, why_not_text
from .. import (
    Column,
    Input,
    InputError,
    Member,
    Note,
    Outcome,
    Part,
    Record,
    Rejection,
    Result,
    Skipped,
    Source,
    read_table,
)
from ..models.tokenizing import UNKNOWN_CHARACTERS
from .converter import require_apart
from .doubts import doubts_about
from .sentences import join_sentences, split_sentences
from .tokens import TranslationTokens, too_long
from .translator import Pending, TranslationTask, Translator

_LEFT_OUT = b"\xff"  # No text in UTF-8 has this byte.
_LINES_PER_CHUNK = 4096
_BYTES_PER_CHAR = 1.3
_AGREEMENT = 0.9
_NO_PREFIX = (
    "texts given to a T5 model without a --prefix to say what to do, "
    'such as "translate English to German: "'
)

Tokens = list[str]


class Translate(TranslationTask):
    """Translate a text file line for line, or add a column of translations to a table."""

    batch_size = 8192
    left_out_part = _LEFT_OUT
    reads_rows = keeps_rows = True

    is_pure = True

    input: Path
    """A text file, or a table: a file, a folder, a pattern or hf://datasets/owner/name."""
    output: Path
    """The file to write. For a table, its name chooses the format."""
    text_column: Annotated[str, Input] = "text"
    """The column of a table to translate."""
    output_column: str = "translation"
    """The column that a table gains."""
    split_sentences: bool = True
    """Translate a text's sentences apart. Turn it off for a model that takes whole paragraphs."""

    def output_folder(self) -> Path:
        return self.output.parent

    @property
    def _columns(self) -> list[Column]:
        return [Column(self.text_column, "--text-column")]

    def sources(self) -> Iterable[Source]:
        if self.output == self.input or self.output.is_dir():
            raise InputError(f"--output {self.output} is the input or a folder. Name a new file.")
        for model in (self.model, self.tokenizer):
            require_apart(self.output, model)
        if self.output.suffix.lower() == ".zip":
            raise InputError(f"--output {self.output} cannot be a zip archive. Name a .gz file.")
        table = self.opener().open(self.input)
        table.arrow_schema()  # Files that do not fit together are refused now.
        if is_table_name(self.output.name) and not table.has_columns(self._columns):
            raise InputError(
                f'{self.input} is plain lines, with no column "{self.text_column}", and --output '
                "names a table. Name a text file, or the column with --text-column; "
                "or for a table without a header, pass --columns."
            )
        if table.format == "step" and self.output_column in table.header([]):
            raise self._column_is_taken()
        read = functools.partial(self._records, table)
        if isinstance(table, TableFile) and not table.has_columns(self._columns):
            table = EveryLine(table, self.text_column)
        return [Source.of_table(table, self._columns, read, gathered_into=self.output.name)]

    def _column_is_taken(self) -> InputError:
        return InputError(
            f'{self.input} has a column "{self.output_column}" already. '
            "Name the new one with --output-column."
        )

    def _records(self, table: Table) -> Iterator[Record | Skipped]:
        if isinstance(table, TableFile) and not table.has_columns(self._columns):
            if table.cells_without_header():
                remark("files taken as plain lines that look like tables (--columns names theirs)")
            for line, text in enumerate(table.lines(), 1):
                yield Record(f"line {line}", text, None, len(text), line)
            return
        for number, row in enumerate(table.rows(self._columns), 1):
            if self.output_column in row.header:
                raise self._column_is_taken()
            if row.values[0] is None:
                remark(f'files with rows that have no "{self.text_column}", and so no translation')
            text = cell_text(row.values[0]) or ""
            problem = row.problem or why_not_text(row.values[0], self._columns[0])
            yield Record(f"row {number}", text, None, len(text), row.line, problem=problem)
        yield from table.skipped()

    def load(self) -> Translator:
        return self.open_translator(self.model, self.quantization)

    @functools.cached_property
    def _tokens(self) -> TranslationTokens:
        return self.tokens_in(self.converted_folder(self.model))  # The child has converted it.

    @functools.cached_property
    def _prefix_length(self) -> int:
        encode = self._tokens.tokenizing.encode
        return len(encode([self._tokens.whole_prefix(self.prefix)])[0]) - len(encode([""])[0])

    def decode_records(self, records: list[Record], /) -> Iterator[list[Tokens] | Rejection]:
        """The tokens of each sentence."""
        tokens, most = self._tokens, self.max_input_tokens or self._tokens.max_tokens
        texts = [
            split_sentences(record.data, tokens.language) if self.split_sentences else [record.data]
            for record in records
        ]
        sources = iter(tokens.sources(list(itertools.chain(*texts)), self.prefix, most))
        for record, sentences in zip(records, texts, strict=True):
            own: list[Any] = list(itertools.islice(sources, len(sentences)))
            yield Rejection(record, too_long(most)) if None in own else own

    def prepare(self, model: Translator, batch: list[Record], /) -> tuple[list[Record], Pending]:
        """Queued behind the running batch, so that no lane waits for that one's last sentences."""
        return batch, model.start([source for record in batch for source in record.decoded], self)

    def process(
        self, model: Translator, batch: tuple[list[Record], Pending], /
    ) -> Iterator[Outcome]:
        records, pending = batch
        for record in records:
            yield Result(record, list(zip(record.decoded, pending, strict=False)))

    def encode_result(
        self, record: Record, value: list[tuple[Tokens, Tokens | None]], /
    ) -> Iterator[Outcome]:
        tokens, sentences, notes = self._tokens, [], set()
        limit = f"{self.max_output_tokens or tokens.max_tokens:,} tokens"
        for source, target in value:
            text, _, was_cut = tokens.translation(target)
            if was_cut and not self.allow_cut:
                advice = "Raise --max-output-tokens, or pass --allow-cut"
                yield Rejection(record, f"its translation reached {limit}. {advice}")
                return
            sentences.append(" ".join(text.splitlines()))
            notes.update([f"translations cut at {limit}"] * was_cut)
            if target is not None:
                notes.update(doubts_about(source[self._prefix_length :], target, text))
                notes.update([UNKNOWN_CHARACTERS] * tokens.has_unknown(source))
                notes.update([_NO_PREFIX] * (tokens.tokenizing.is_t5 and not self.prefix))
        yield Part(record, join_sentences(sentences).encode())
        yield from (Note(record, text) for text in sorted(notes))

    def gather(self, path: str, members: Iterator[Member], /) -> Iterator[bytes]:
        if not is_table_name(path):
            return packed_as_named(path, _lines(members))
        table, header = self.opener().open(self.input), []
        types = {field.name: field.type for field in table.arrow_schema() or ()}
        if (
            table.format in ("json", "tar", "step") or len(table.parts) > 1
        ):  # Their rows may differ.
            names = (name for row in table.rows(self._columns) for name in row.header)
            header = [*dict.fromkeys(names), self.output_column]
        return table_bytes(path, self._rows(table, members), header=header, types=types)

    def _rows(self, table: Table, members: Iterator[Member]) -> Iterator[list[tuple[str, Any]]]:
        # Should the input have changed, the worker sees that by its digest and withholds the file.
        for row, (_, part) in zip(table.rows(self._columns), members, strict=False):
            if part == _LEFT_OUT:
                continue
            added = (self.output_column, None if part is None else part.decode())
            yield [*zip(row.header, row.cells, strict=True), added]

    def made_columns(self) -> Sequence[str]:
        return [self.output_column]

    def made_cells(self, part: bytes | None, files: Sequence[Path], /) -> dict[str, Any]:
        return {self.output_column: (part or b"").decode()}

    def ungather(self, shard: Path, /) -> Iterator[Member]:
        if not is_table_name(shard.name):
            with open_bytes(shard) as file:
                yield from (Member("", line.rstrip(b"\r\n")) for line in file)
            return
        columns = [Column(self.output_column, "--output-column")]
        for row in read_table(shard, columns, "utf-8", quotes="csv"):
            yield Member("", (cell_text(row.values[0]) or "").encode())

    def agrees(self, theirs: bytes, ours: bytes, /) -> bool:
        """A sentence's batch-mates can tip a near tie between two words."""
        return difflib.SequenceMatcher(None, theirs, ours, autojunk=False).ratio() >= _AGREEMENT

    def expected_bytes(self, record: Record, /) -> int | None:
        return int(record.weight * _BYTES_PER_CHAR) + 1


def _lines(members: Iterator[Member]) -> Iterator[bytes]:
    while some := list(itertools.islice(members, _LINES_PER_CHUNK)):
        # A record that is left out keeps its line, empty, since lines are matched by number.
        yield b"".join((member.part or b"").replace(_LEFT_OUT, b"") + b"\n" for member in some)

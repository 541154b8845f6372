"""@task: an ordinary task, made from a function."""

import functools
import inspect
import operator
import time
import typing
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, overload

import orjson
from pydantic import Field, create_model

from ...storage import cells
from ...storage.digests import digest_files
from ...storage.inputs.table import Table
from .. import Input, InputError, JobError, Note, Outcome, Record, Rejection
from ..contract.calls import Answers, BulkCall, CallingTask
from ..contract.task import Cells
from ..reading import ReadsImages
from .base import ChoosesFormat, RowTask
from .numbers import DecimalMark
from .parameters import REQUIRED, Parameter, parameter_of
from .returned import as_it_is_now, drained, one_for_each, row_of
from .returned_columns import returned_columns

_ASYNC_CONCURRENCY = 8
_NOT_A_MODEL = "a name, and no files to pin"
_Kind = inspect.Parameter


class Drop(Exception):
    """Return or raise this to leave a row out. The summary counts each reason."""

    def __init__(self, reason: str = "no reason given") -> None:
        super().__init__(reason)


class FunctionTask(RowTask, CallingTask):  # Pydantic takes model_post_init from the first base.
    source_functions: ClassVar[tuple[Any, ...]]
    """The function, then its `load` if it has one."""
    function: ClassVar[Any]
    """As it was written, to call in a test."""
    _parameters: ClassVar[Sequence[Parameter]]
    _options: ClassVar[Sequence[str]]
    _load_options: ClassVar[Sequence[str]]

    def __init__(self, **options: Any) -> None:
        """Only so that type checkers take the options that a function adds."""
        super().__init__(**options)

    __init__.__pydantic_base_init__ = True  # pyright: ignore[reportFunctionMemberAccess]

    def parameters(self, table: Table) -> Sequence[Parameter]:
        return self._parameters

    def arguments(self) -> Sequence[Parameter]:
        return self._parameters

    def parameter_count(self) -> int:
        return len(self._parameters)

    def open_input(self) -> Table:
        media = (p.media or p.name for p in self._parameters)
        kind: Any = next((kind for kind in media if kind in ("image", "audio")), None)
        needed = [p for p in self._parameters if p.default is REQUIRED or p.name == "text"]
        match [p for p in needed if p.name != "id"]:
            case [only] if only.kind is Path and not (kind or only.name == "text"):
                return self.open_files(self.column_for(only) or only.name)
        return self.opener(kind).open_all(self.input)

    def shaping_files(self) -> Sequence[Path]:
        own = [name for name in self.path_options() if name not in ("input", "output")]
        values = [getattr(self, name) for name in own]
        paths = (path for v in values if v for path in (v if isinstance(v, list | tuple) else [v]))
        return [path for path in paths if path.exists()]

    def made_columns(self) -> Sequence[str] | None:
        is_file = self.form == "files" and self._output.suffix.lower() != ".json"
        return [self.name] if is_file else returned_columns(type(self).function)

    def paths_seen(self, data: str, files: str, /) -> Sequence[str]:
        pairs = zip(self._parameters, orjson.loads(data) or (), strict=False)
        stored = [cell for each, cell in pairs if not (each.media or each.kind is bytes)]
        # A file within a table has no path, and its place there moves.
        paths = [each if type(each) is str else "" for each in orjson.loads(files)]
        return [paths[place] for place in cells.files_in(stored) if paths[place]]

    def load_key(self) -> Any:
        options = self.options()
        return [[options[name] for name in self._load_options], digest_files(self.shaping_files())]

    def load(self) -> Any:
        for load in self.source_functions[1:]:
            return load(**{name: getattr(self, name) for name in self._load_options})
        return None

    @classmethod
    def decodes(cls) -> bool:
        return any(parameter.media for parameter in cls._parameters)

    def decode_record(self, record: Record, /) -> tuple[list[Any], list[str]]:
        """The function's arguments, and what was noticed in them."""
        notes: list[str] = []
        pairs = zip(self._parameters, record.data, strict=False)
        return [p.argument(c, record.files, notes, **self._opening) for p, c in pairs], notes

    @functools.cached_property
    def _opening(self) -> dict[str, Any]:
        if not isinstance(self, ReadsImages):
            return {}
        return {"background": self.background, "stretch": self.stretch_levels}

    @functools.cached_property
    def _bound(self) -> Callable[..., Any]:
        options = {name: getattr(self, name) for name in self._options}
        function = type(self).function
        return functools.partial(function, **options) if options else function

    def call(self, model: Any, records: list[Record], /) -> Answers | Awaitable[Answers]:
        for record in records:
            record.decoded = record.decoded or self.decode_record(record)
        arguments = records[0].decoded[0]
        if self.call_size:
            arguments = list(map(list, zip(*(r.decoded[0] for r in records), strict=True)))
        if len(self.source_functions) > 1:
            arguments = [model, *arguments]
        if self.is_async:
            return self._awaited(arguments, records)
        try:
            returned = self._bound(*arguments)
            returned = _drained(returned, records) if isinstance(returned, Iterator) else returned
        except Drop as drop:
            returned = drop
        return self._answers(records, returned)

    def calls_in_bulk(self) -> bool:
        return not (self.call_size or self.is_async or self.decodes() or self.form == "files")

    def bulk_call(self, model: Any, data: list[Any], /) -> BulkCall:
        parameters, function = self._parameters, self._bound
        if len(self.source_functions) > 1:
            function = functools.partial(function, model)
        count, is_table = len(parameters), self.form == "table"
        widths = set(map(len, data))
        is_ready = min(widths) >= count and all(
            each.takes_as_they_are(map(operator.itemgetter(index), data))
            for index, each in enumerate(parameters)
        )
        keeps_cells = not is_table and widths != {count}

        def arguments(row: list[Any]) -> list[Any]:
            if is_ready:
                return row[:count]
            return [p.argument(c, (), []) for p, c in zip(parameters, row, strict=False)]

        def call_each(rows: Iterator[list[Any]], parts: list[Any], until: float) -> Any:
            clock, dumps = time.monotonic, cells.dumps
            for row in rows if is_ready and widths == {count} else map(arguments, rows):
                try:
                    returned = function(*row)
                except Drop as drop:
                    return (drop,)
                if type(returned) is not dict or keeps_cells or (not is_table and "id" in returned):
                    return (returned,)
                try:
                    parts.append(dumps(returned))
                except TypeError:
                    return (returned,)
                if clock() > until:
                    break
            return None

        return call_each

    def outcomes_after(self, record: Record, answer: Any, /) -> Sequence[Outcome]:
        (returned,), record.decoded = answer, ([], [])
        try:
            returned = _drained(returned, [record]) if isinstance(returned, Iterator) else returned
        except Drop as drop:
            returned = drop
        return self._answer(record, returned)

    async def _awaited(self, arguments: list[Any], records: list[Record]) -> Answers:
        try:
            started = self._bound(*arguments)
            returned = (
                [as_it_is_now(row) async for row in started]
                if inspect.isasyncgen(started)
                else await started
            )
        except Drop as drop:
            returned = drop
        return self._answers(records, returned)

    def _answers(self, records: list[Record], returned: Any) -> Answers:
        if not self.call_size:
            return [self._answer(records[0], returned)]
        if isinstance(returned, Drop):
            raise JobError(f"{self.name} gave one Drop for a batch. Put it in its row's place.")
        given = list(map(list, zip(*(record.decoded[0] for record in records), strict=True)))
        return list(map(self._answer, records, one_for_each(returned, given, self.name)))

    def _answer(self, record: Record, returned: Any) -> list[Outcome]:
        outcomes: list[Outcome]
        if type(returned) is dict:
            outcomes = self.outcomes(record, returned)
        elif isinstance(returned, Drop) or (type(returned) is list and not returned):
            outcomes = self.dropped(record, str(returned or "it gave no rows"))
        elif (row := row_of(returned)) is not None:
            outcomes = self.outcomes(record, row)
        elif type(returned) is list and None not in (rows := list(map(row_of, returned))):
            outcomes = self.outcomes(record, typing.cast(list[Cells], rows))
        else:
            advice = 'Return a dict of new columns, or Drop("why") to leave the row out'
            outcomes = [Rejection(record, f"{self.name} gave {returned!r:.60}. {advice}")]
        notes, record.decoded = record.decoded[1], None
        return outcomes + [Note(record, text) for text in notes] if notes else outcomes


def _drained(rows: Iterator[Any], records: list[Record]) -> Any:
    """The rows that a function yields. It may return a Drop, or rows if it has yielded none."""
    made, last = drained(rows)
    if last is None:
        return made
    is_rows = type(last) is list or row_of(last) is not None
    if isinstance(last, Drop) or (is_rows and not made):
        return last
    for record in records:
        record.decoded[1].append(f"its returned {type(last).__name__} is ignored. Yield every row")
    return made


@overload
def task(function: Callable[..., Any], /, **settings: Any) -> type[FunctionTask]: ...


@overload
def task(
    *,
    load: Callable[..., Any] | None = None,
    batch_size: int | None = None,
    concurrency: int | None = None,
    rate: float | None = None,
    queue: str | None = None,
    name: str | None = None,
    version: int = 1,
    pure: bool = False,
    depends_on: Sequence[str | Path] = (),
) -> Callable[[Callable[..., Any]], type[FunctionTask]]: ...


def task(function: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Make a task of a function. Its parameters name the columns that it reads.

    It returns a dict of new columns, a list of such dicts to make several rows, or a `Drop`.
    Its keyword-only parameters are options, and so are all those of `load`, which gives the
    function's first argument. With `batch_size`, it takes lists and returns one. With `pure`, rows
    with equal arguments are computed once. `depends_on` names files that native code opens.
    """
    return _make_task(function, **settings) if function else functools.partial(task, **settings)


def _make_task(
    function: Callable[..., Any],
    *,
    load: Callable[..., Any] | None = None,
    batch_size: int | None = None,
    concurrency: int | None = None,
    rate: float | None = None,
    queue: str | None = None,
    name: str | None = None,
    version: int = 1,
    pure: bool = False,
    depends_on: Sequence[str | Path] = (),
) -> type[FunctionTask]:
    title = getattr(function, "__name__", "function").strip("<>")
    for setting, value in {
        "batch_size": batch_size,
        "concurrency": concurrency,
        "rate": rate,
    }.items():
        if value is not None and not value > 0:
            raise InputError(f"{title} has {setting}={value}. Give a number above 0.")
    if inspect.iscoroutinefunction(load):
        raise InputError(f"The load of {title} is async. Make it a plain function.")
    declared = list(inspect.signature(function).parameters.values())
    columns = [each for each in declared if each.kind != _Kind.KEYWORD_ONLY][bool(load) :]
    if not columns or {each.kind for each in declared} & {_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD}:
        first = "the model, and then " * bool(load)
        raise InputError(f"{title} must take {first}each column that it reads by its name.")
    parameters = [
        parameter_of(each, _annotation(each, function), is_listed=bool(batch_size))
        for each in columns
    ]
    options = {e.name: _field(e, function) for e in declared if e.kind == _Kind.KEYWORD_ONLY}
    load_options = _options_of(load) if load else {}
    has_images = any(parameter.media == "image" for parameter in parameters)
    bases: Any = (
        (FunctionTask,) if "format" in options | load_options else (ChoosesFormat, FunctionTask)
    )
    bases += (ReadsImages,) * has_images
    fields = _column_flags(parameters)
    if any(parameter.is_number for parameter in parameters):
        about = "How to read 1,200 and 1.200 in text. By default, a doubtful number fails its row."
        fields["decimal_mark"] = (
            Annotated[DecimalMark | None, Input],
            Field(None, description=about),
        )
    for option in options | load_options:
        if option in fields or any(option in b.model_fields or hasattr(b, option) for b in bases):
            raise InputError(f'{title} has an option "{option}", which batchmill uses. Rename it.')
    fields |= options | load_options
    kind: Any = create_model(
        title,
        __base__=bases,
        __module__=function.__module__,
        __doc__=function.__doc__ or "",
        **fields,
    )
    kind.is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    kind.name, kind.version, kind.queue = (
        name or title,
        version,
        queue or ("gpu" if load else "cpu"),
    )
    kind.function, kind.source_functions = staticmethod(function), (function, *filter(None, [load]))
    kind._parameters, kind._options, kind._load_options = parameters, [*options], [*load_options]
    kind.depends_on = depends_on
    kind.call_size, kind.default_rate, kind.is_pure = batch_size, rate, pure
    kind.default_concurrency = concurrency or (_ASYNC_CONCURRENCY if kind.is_async else 1)
    return kind


def _column_flags(parameters: Sequence[Parameter]) -> dict[str, Any]:
    return {
        f"{each.name}_column": (
            Annotated[str | None, Input],
            Field(None, description=f'The column to read as "{each.name}".'),
        )
        for each in parameters
        if each.name != "id"
    }


def _options_of(load: Callable[..., Any]) -> dict[str, Any]:
    """Its `model: str` is pinned, as that of any task is."""
    if not inspect.isfunction(load):
        return {}
    declared = inspect.signature(load).parameters.values()
    named = (
        each for each in declared if each.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)
    )
    return {each.name: _field(each, load, pins=True) for each in named}


def _field(declared: inspect.Parameter, function: Any, *, pins: bool = False) -> tuple[Any, Any]:
    annotation: Any = _annotation(declared, function)
    default = declared.default
    if annotation is REQUIRED or isinstance(annotation, str):
        kind = Path if isinstance(default, Path) else type(default)
        annotation = str if default is REQUIRED else Any if default is None else kind
    if declared.name == "model" and annotation is str and not pins:
        annotation = Annotated[str, _NOT_A_MODEL]
    optional: Any = typing.Optional
    return optional[
        annotation
    ] if default is None else annotation, ... if default is REQUIRED else default


def _annotation(declared: inspect.Parameter, function: Any) -> Any:
    """It stays text if it names something that is imported only for type checkers."""
    if not isinstance(declared.annotation, str):
        return declared.annotation
    try:
        return eval(declared.annotation, getattr(inspect.unwrap(function), "__globals__", {}))
    except NameError:
        return declared.annotation

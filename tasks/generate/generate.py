"""generate: one question to a language model for each row."""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Awaitable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from ...common.errors import malformed_url, require_extra
from ...common.secrets import redact
from ...storage.inputs.columns import fold
from ...storage.inputs.table import Table
from .. import (
    Device,
    HaltIfCommon,
    Input,
    InputError,
    ModelFiles,
    Note,
    Record,
    Revision,
    Source,
    Tuning,
    read_text,
)
from ..contract.calls import Answers, CallingTask
from ..contract.task import Cells
from ..contract.usage import PaidCall, Tokens, current_meter
from ..reading import ReadsImages
from ..rows.base import RowTask
from ..rows.parameters import Content, Parameter
from .answers import AnswerForm, BadAnswer, schema_of
from .asking import LanguageModel, Question, Reply
from .prompts import Template, image_part

_TRIES = 3
_IMAGE = Parameter("(image)", "image", may_be_null=False)
# Generous, since a budget reserves by these.
_BYTES_PER_TOKEN, _TOKENS_OF_A_TEMPLATE, _TOKENS_OF_AN_IMAGE = 2, 64, 2000
_WAIT_SECONDS = 0.05
_SET_BY_US = {"model", "messages", "max_tokens", "max_completion_tokens", "n", "stream"}
_FOR_A_RESIDENT = {"top_k", "repetition_penalty", "chat_template_kwargs"}


class Generate(RowTask, CallingTask, ReadsImages):
    """Ask a language model about each row, and save its answer as text or as typed columns."""

    is_async = True
    default_concurrency = None
    opens_paid_calls = True

    prompt: str = ""
    """A Jinja template, whose variables are columns: "Judge this review: {{ text }}"."""
    prompt_file: Annotated[str | None, Tuning] = Field(None, exclude=True)
    """A file with the prompt."""
    system: str | None = None
    """The system message, which is a template too."""
    image_column: Annotated[str | None, Input] = None
    """A column of images, or of their paths, to send with the prompt."""
    answer: Any = None
    """A JSON Schema file, or in Python a Pydantic class. Its fields become the new columns."""
    column_prefix: str = ""
    """Put before the names of the new columns."""
    base_url: Annotated[str | None, Tuning] = None
    """An OpenAI-compatible server, such as http://127.0.0.1:8000/v1. Its key is OPENAI_API_KEY."""
    model: Annotated[str, ModelFiles(unless="base_url")]
    """The server's name for it. Without a server, a hub name or a folder."""
    revision: Revision = None
    device: Device = "auto"
    samples: PositiveInt = 1
    """Answers for each row. Above 1, each becomes a row of its own."""
    max_tokens: Annotated[PositiveInt, Tuning] = 1024
    """The longest answer. One that is cut off is never taken, so a change keeps all results."""
    temperature: NonNegativeFloat | None = None
    """0 takes the likeliest token. By default, as the server or the model has it."""
    top_p: Annotated[float | None, Field(gt=0, le=1)] = None
    """Draw only from the likeliest tokens that together have this probability."""
    seed: int | None = None
    """Makes the draws repeatable, as far as the model allows."""
    extra_body: dict[str, Any] | None = None
    """More fields for each request, such as {"reasoning_effort": "low"}."""

    @model_validator(mode="wrap")
    @classmethod
    def _read_prompt_file(cls, options: Any, validate: Any) -> Any:
        """The job keeps the text, so that workers and `restore` need no file."""
        if not (isinstance(options, dict) and (file := options.get("prompt_file"))):
            return validate(options)
        if options.get("prompt"):
            raise InputError("Give either --prompt or --prompt-file.")
        if not (path := Path(file).expanduser()).is_file():
            raise InputError(f"--prompt-file {file} is no file. Check the path.")
        task = validate(options | {"prompt": "\n".join(read_text(path).splitlines())})
        task.model_fields_set.discard("prompt")  # For --set, which makes the task anew.
        return task

    @field_validator("answer")
    @classmethod
    def _as_schema(cls, answer: Any) -> Any:
        return None if answer is None else schema_of(answer)

    @field_validator("base_url")
    @classmethod
    def _check_address(cls, url: str | None) -> str | None:
        try:
            parts = urlsplit(url or "")
            is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError as error:
            raise malformed_url("--base-url", url or "") from error
        if url is not None and not is_whole:
            raise InputError(
                "--base-url must be a whole address, such as http://127.0.0.1:8000/v1."
            )
        return url

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.prompt.strip():
            raise InputError('Give a --prompt, such as "Judge: {{ text }}", or a --prompt-file.')
        if not self.arguments():
            raise InputError(
                "The prompt names no column, so every row would be asked the same. "
                "Name one with two braces, as {{ text }}."
            )
        if self.samples > 1 and self.temperature == 0:
            raise InputError("--samples at --temperature 0 would all be alike. Raise it.")
        own = {name for name in ("temperature", "top_p", "seed") if getattr(self, name) is not None}
        own |= _SET_BY_US | ({"response_format"} if self.answer else set())
        if taken := own & {*(self.extra_body or ())}:
            raise InputError(f'--extra-body has "{min(taken)}", which generate sets. Leave it out.')
        others = sorted({*(self.extra_body or ())} - _FOR_A_RESIDENT)
        if not self.base_url and (self.image_column or others):
            what = "--image-column" if self.image_column else f'"{others[0]}" in --extra-body'
            raise InputError(f"{what} needs a server. Pass --base-url.")
        return self

    @classmethod
    def queue_for(cls, options: Mapping[str, Any]) -> str:
        return "cpu" if options["base_url"] else "gpu"

    @functools.cached_property
    def _templates(self) -> dict[str, Template]:
        system = {"system": Template(self.system, "--system")} if self.system else {}
        return system | {"user": Template(self.prompt, "--prompt")}

    @functools.cached_property
    def _form(self) -> AnswerForm:
        return AnswerForm(self.answer)

    @functools.cached_property
    def _variables(self) -> list[Parameter]:
        names = (name for template in self._templates.values() for name in template.variables)
        return list(map(Parameter, dict.fromkeys(names)))

    def arguments(self) -> Sequence[Parameter]:
        return [*self._variables, _IMAGE] if self.image_column else self._variables

    def parameters(self, table: Table) -> Sequence[Parameter]:
        return self.arguments()

    def parameter_count(self) -> int:
        return len(self.arguments())

    def column_for(self, parameter: Parameter) -> str | None:
        return self.image_column if parameter is _IMAGE else None

    def flag_for(self, parameter: Parameter) -> str:
        return "--image-column" if parameter is _IMAGE else "the prompt's {{ variables }}"

    def made_columns(self) -> Sequence[str]:
        return [self.column_prefix + name for name in self._form.columns]

    def open_input(self) -> Table:
        return self.opener("image" if self.image_column else None).open_all(self.input)

    def sources(self) -> Iterable[Source]:
        sources = list(super().sources())
        self._refuse_to_replace_columns(self.open_input())
        suffix = self._output.suffix.lower()
        is_one_text = not self.answer and suffix in (".txt", ".md")
        if self.form == "files" and (self.samples > 1 or not (is_one_text or suffix == ".json")):
            raise InputError(f"{self.output} cannot hold these answers. Name a table as --output.")
        # Rows that are read in bulk keep the input's order.
        return [dataclasses.replace(source, read_many=None) for source in sources]

    def _refuse_to_replace_columns(self, table: Table) -> None:
        columns = self._columns(table)
        kept = self.keep_columns
        if self.form == "table":
            kept = [name for part in table.parts for name in part.header(columns)]
        taken = {*map(fold, kept), "id", fold(self.id_column or "id")}
        if clash := next((name for name in self.made_columns() if fold(name) in taken), None):
            raise InputError(
                f'The answers would replace the column "{clash}". '
                "Pass --column-prefix, such as model_, to have both."
            )

    def _fill(self, record: Record, values: list[Any]) -> None:
        super()._fill(record, values)
        # Records of one weight are taken in the order of their cells, and so of their prompts. A
        # server then finds in its cache what they share.
        record.weight = 1

    def load_key(self) -> Any:
        return [self.base_url, self.model] if self.base_url else self.device

    def load(self) -> LanguageModel:
        if self.image_column:
            require_extra("images", "PIL", needed_for="--image-column")
        if self.base_url:
            from .server import Server

            return Server(self.base_url, self.model)
        from .resident import Resident

        return Resident(Path(self.model), self.device)

    def call(self, model: LanguageModel, records: list[Record], /) -> Awaitable[Answers]:
        (record,), notes = records, []
        cells = {
            each.name: each.argument(cell, record.files, notes)
            for each, cell in zip(self._variables, record.data, strict=False)
        }
        messages: list[dict[str, Any]] = [
            {"role": role, "content": template.render(cells)}
            for role, template in self._templates.items()
        ]
        size = sum(len(each["content"].encode(errors="replace")) for each in messages)
        tokens = size // _BYTES_PER_TOKEN + _TOKENS_OF_A_TEMPLATE
        if self.image_column:
            text = {"type": "text", "text": messages[-1]["content"]}
            messages[-1]["content"] = [self._image_of(record, notes), text]
            tokens += _TOKENS_OF_AN_IMAGE
        return self._answered(model, record, messages, Tokens(tokens, self.max_tokens), notes)

    def _image_of(self, record: Record, notes: list[str]) -> dict[str, Any]:
        stored = record.data[len(self._variables)]
        name = self.image_column or ""
        file = Parameter(name, Path, may_be_null=False).argument(stored, record.files, notes)
        file = Content(file, name) if type(file) is bytes else file
        return image_part(file, notes, background=self.background, stretch=self.stretch_levels)

    @functools.cached_property
    def _drawn(self) -> dict[tuple[Any, str], list[Cells]]:
        """The samples so far of rows that a refusal has interrupted."""
        return {}

    async def _answered(
        self, model: LanguageModel, record: Record, messages: Any, most: Tokens, notes: list[str]
    ) -> Answers:
        rows = self._drawn.setdefault(key := (record.key, repr(messages)), [])
        try:
            # A budget that ran out between a row's samples would waste those that it has.
            async with self._metered(PaidCall(most, times=self.samples), reserves=self.samples > 1):
                while len(rows) < self.samples:
                    cells = await self._good_answer(model, messages, most, len(rows))
                    rows.append({self.column_prefix + name: cell for name, cell in cells.items()})
        finally:
            if len(rows) in (0, self.samples):
                self._drawn.pop(key, None)
        outcomes = self.outcomes(record, rows if self.samples > 1 else rows[0])
        return [outcomes + [Note(record, text) for text in notes]]

    @functools.cached_property
    def _question(self) -> Question:
        sampling = self.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        sampling |= self.extra_body or {}
        return Question([], self._form.to_ask_for(), self.max_tokens, sampling, self.samples > 1)

    async def _good_answer(
        self, model: LanguageModel, messages: Any, most: Tokens, sample: int
    ) -> Cells:
        question, tries = self._question._replace(messages=messages), 0
        while True:
            if self.seed is not None:  # With the same seed, a bad answer would come again.
                seed = self.seed + sample + tries * self.samples
                question = question._replace(sampling=question.sampling | {"seed": seed})
            async with self._metered(call := PaidCall(most), reserves=self.samples == 1):
                reply, tries = await model.ask(question, call), tries + 1
            try:
                if reply.ending != "whole":
                    raise BadAnswer(f"was {reply.ending}")
                return self._form.cells(reply.text)
            except BadAnswer as bad:
                if tries == _TRIES or reply.would_repeat:
                    raise self._failure(bad, reply) from None

    def _failure(self, bad: BadAnswer, reply: Reply) -> HaltIfCommon:
        cause, advice = (
            f"the answer {bad}",
            "Check the prompt, and that the server follows --answer",
        )
        if reply.ending == "cut off":
            cause += f" at --max-tokens {self.max_tokens}"
            advice = "Raise --max-tokens, which keeps the finished rows"
        return HaltIfCommon(f"{cause}: {redact(reply.text)[:3000]}", advice)

    @functools.cached_property
    def _reserving(self) -> asyncio.Lock:
        return asyncio.Lock()

    @contextlib.asynccontextmanager
    async def _metered(self, call: PaidCall, *, reserves: bool) -> AsyncIterator[None]:
        meter = current_meter()
        try:
            if reserves and meter.has_budget:
                async with self._reserving:  # So that only the first in line asks the ledger.
                    while not await asyncio.to_thread(meter.open, call):
                        await asyncio.sleep(_WAIT_SECONDS)
            elif reserves:
                meter.open(call)
            yield
        finally:
            meter.close(call)

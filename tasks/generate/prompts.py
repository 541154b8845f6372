"""Templates whose variables are columns, and the messages that they give for a row."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...storage.inputs.images import open_rgb
from ...storage.inputs.media import suffix_by_content
from .. import InputError

_SENT_AS_THEY_ARE = {".jpg": "jpeg", ".png": "png"}


class _Null(jinja2.StrictUndefined):
    """A null cell. A template may test it, but printing it would put "None" into a prompt."""

    def __bool__(self) -> bool:  # pyright: ignore[reportIncompatibleMethodOverride]
        return False

    def __eq__(self, other: object) -> bool:  # pyright: ignore[reportIncompatibleMethodOverride]
        return other is None

    def __ne__(self, other: object) -> bool:  # pyright: ignore[reportIncompatibleMethodOverride]
        return other is not None

    def __repr__(self) -> str:
        """Within a list or a dict that is printed whole."""
        return "None"


def _for_json(value: Any) -> None:
    if not isinstance(value, _Null):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def _printable(value: Any) -> Any:
    if isinstance(value, jinja2.Undefined):
        return value  # It raises with its own words.
    if value is None or isinstance(value, bytes) or callable(value):
        kind = "a null" if value is None else f"a value of the type {type(value).__name__}"
        raise jinja2.TemplateRuntimeError(f"it prints {kind}, which is no text")
    return value


_environment = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined, finalize=_printable)
_environment.globals.clear()  # They would hide columns such as "range".
_environment.tests["none"] = lambda value: value is None or isinstance(value, _Null)
_environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "default": _for_json}


class Template:
    def __init__(self, text: str, flag: str) -> None:
        self._flag = flag
        try:
            tree = _environment.parse(text)
            free, self._template = (
                meta.find_undeclared_variables(tree),
                _environment.from_string(text),
            )
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"{flag} is no Jinja template: {error.message} (line {error.lineno}). "
                "Name a column as {{ text }}, and put other braces into {% raw %}...{% endraw %}."
            ) from error
        named = (node.name for node in tree.find_all(nodes.Name))
        self.variables = list(dict.fromkeys(name for name in named if name in free))
        """In the order in which they appear."""

    def render(self, cells: Mapping[str, Any]) -> str:
        given = {name: _with_nulls(name, cell) for name, cell in cells.items()}
        try:
            return self._template.render(given)
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise InputError(f"{self._flag} does not fit it: {error}") from error


def _with_nulls(name: str, cell: Any) -> Any:
    if type(cell) is dict:
        return {key: _with_nulls(f"{name}.{key}", part) for key, part in cell.items()}
    if type(cell) is list:
        return [_with_nulls(f"{name}[{at}]", part) for at, part in enumerate(cell)]
    advice = f'To allow that, write {{{{ {name} | default("") }}}}'
    return _Null(f'its "{name}" is null. {advice}') if cell is None else cell


def image_part(file: Any, notes: list[str], **opening: Any) -> dict[str, Any]:
    """A JPEG or PNG file is sent as it is, unless it has to be corrected."""
    opened, content = open_rgb(file, **opening), file.read_bytes()
    notes += opened.corrections + opened.doubts
    kind = _SENT_AS_THEY_ARE.get(suffix_by_content(content) or "")
    # Only the image that Pillow has opened knows its format. One that was changed is another.
    if not (kind and opened.image.format):
        kind = "jpeg" if kind == "jpeg" else "png"
        opened.image.save(buffer := io.BytesIO(), kind, quality=95)
        content = buffer.getvalue()
    url = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}

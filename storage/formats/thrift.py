"""Thrift's compact encoding, in which Parquet has its footer. Arrow cannot edit one.

No field needs to be known: whatever is read is written back as it was.
"""

import io
from typing import Any, NamedTuple

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, STRUCT = (*range(1, 10), 12)
_WIDTHS = {TRUE: 1, FALSE: 1, BYTE: 1, DOUBLE: 8}
_MOST_IN_A_NIBBLE = 15


class Typed(NamedTuple):
    """A field with its value, or a list with its items."""

    type: int
    value: Any


Struct = dict[int, Typed]
"""By the fields' numbers."""


def loads(content: bytes) -> Struct:
    return _read(io.BytesIO(content), STRUCT)


def dumps(struct: Struct) -> bytes:
    _write(content := bytearray(), STRUCT, struct)
    return bytes(content)


def _read(file: io.BytesIO, type_: int) -> Any:
    if type_ in (I16, I32, I64):
        number = _read_size(file)
        return (number >> 1) ^ -(number & 1)
    if type_ == STRUCT:
        struct, number = {}, 0
        while head := file.read(1)[0]:
            step, own = divmod(head, 16)
            number = number + step if step else _read(file, I16)
            struct[number] = Typed(own, None if own in (TRUE, FALSE) else _read(file, own))
        return struct
    if type_ == LIST:
        count, own = divmod(file.read(1)[0], 16)
        count = _read_size(file) if count == _MOST_IN_A_NIBBLE else count
        return Typed(own, [_read(file, own) for _ in range(count)])
    return file.read(_read_size(file) if type_ == BINARY else _WIDTHS[type_])


def _read_size(file: io.BytesIO) -> int:
    size = shift = 0
    while (byte := file.read(1)[0]) > 127:
        size, shift = size | (byte & 127) << shift, shift + 7
    return size | byte << shift


def _write(content: bytearray, type_: int, value: Any) -> None:
    if type_ in (I16, I32, I64):
        _write_size(content, (value << 1) ^ (value >> 63))
    elif type_ == STRUCT:
        last = 0
        for number, field in sorted(value.items()):
            step, last = number - last, number
            content.append(16 * step + field.type if step <= _MOST_IN_A_NIBBLE else field.type)
            if step > _MOST_IN_A_NIBBLE:
                _write(content, I16, number)
            if field.type not in (TRUE, FALSE):
                _write(content, *field)
        content.append(0)
    elif type_ == LIST:
        own, items = value
        content.append(16 * min(len(items), _MOST_IN_A_NIBBLE) + own)
        if len(items) >= _MOST_IN_A_NIBBLE:
            _write_size(content, len(items))
        for item in items:
            _write(content, own, item)
    else:
        if type_ == BINARY:
            _write_size(content, len(value))
        content += value


def _write_size(content: bytearray, size: int) -> None:
    while size > 127:
        content.append(size & 127 | 128)
        size >>= 7
    content.append(size)

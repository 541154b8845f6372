"""An Arrow column's cells as Python values, with the shapes that `to_pylist` would lose."""

from typing import Any

import numpy as np

from ...common.errors import InputError
from ..cells import Map


def python_cells(column: Any) -> list[Any]:
    cells, kind = column.to_pylist(), column.type
    if "map<" not in (name := str(kind)) and "fixed_shape_tensor" not in name:
        return cells
    return [_shaped(cell, kind) for cell in cells]


def _shaped(cell: Any, kind: Any) -> Any:
    if cell is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.fixed_shape_tensor":
        stored = np.array(cell, kind.value_type.to_pandas_dtype()).reshape(kind.shape)
        return stored.transpose(_axes_of(kind))
    if hasattr(kind, "item_type"):
        return Map((key, _shaped(item, kind.item_type)) for key, item in cell)
    if hasattr(kind, "value_field"):
        return [_shaped(item, kind.value_type) for item in cell]
    if hasattr(kind, "fields"):
        return {field.name: _shaped(cell[field.name], field.type) for field in kind.fields}
    return cell


def _axes_of(kind: Any) -> list[int] | None:
    """pyarrow writes the inverse of the order that the format defines. Often the two are equal."""
    if (axes := kind.permutation) and axes != np.argsort(axes).tolist():
        raise InputError(
            f"A tensor column has its axes in the order {axes}, which programs read in different "
            "ways. Save it again from np.ascontiguousarray(tensors)."
        )
    return axes

"""How far one output of the export is from the original's."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Comparison:
    paddle_output: str
    onnx_output: str
    paddle_shape: list[int]
    onnx_shape: list[int]
    paddle_dtype: str
    onnx_dtype: str
    problem: str | None = None
    max_abs_error: float | None = None
    max_abs_error_at: list[int] | None = None
    max_rel_error: float | None = None
    max_rel_error_at: list[int] | None = None

    @property
    def name(self) -> str:
        same = self.paddle_output == self.onnx_output
        return self.paddle_output if same else f"{self.paddle_output} ({self.onnx_output} in ONNX)"


def compare(
    names: tuple[str, str], original: np.ndarray, export: np.ndarray, atol: float, rtol: float
) -> Comparison:
    """Like numpy.allclose, except that shapes must be equal and that NaN never passes."""
    found = Comparison(
        *names, list(original.shape), list(export.shape), original.dtype.name, export.dtype.name
    )
    nans = [
        side for side, array in [("Paddle", original), ("ONNX", export)] if np.isnan(array).any()
    ]
    if original.shape != export.shape:
        found.problem = f"shape {export.shape} in place of {original.shape}"
    elif nans:
        found.problem = f"NaN from {' and '.join(nans)}"
    elif original.size:
        expected, actual = original.astype(np.float64), export.astype(np.float64)
        with np.errstate(all="ignore"):
            absolute = np.where(expected == actual, 0, np.abs(actual - expected))
            relative = np.where(expected == 0, 0, absolute / np.abs(expected))
        found.max_abs_error, found.max_abs_error_at = _worst(absolute)
        found.max_rel_error, found.max_rel_error_at = _worst(relative)
        is_exact = original.dtype.kind in "biu"
        wrong = original != export if is_exact else ~np.isclose(actual, expected, rtol, atol)
        if count := int(wrong.sum()):
            found.problem = (
                f"{count:,} of {original.size:,} values differ, by up to {absolute.max():.3g}"
            )
    if not found.problem and original.dtype != export.dtype:
        found.problem = f"dtype {export.dtype} in place of {original.dtype}"
    return found


def _worst(errors: np.ndarray) -> tuple[float, list[int]]:
    errors = np.nan_to_num(errors, nan=np.finfo(np.float64).max)  # JSON has no infinity.
    return float(errors.max()), [int(i) for i in np.unravel_index(errors.argmax(), errors.shape)]

"""One case, or a run of chunks, through both models."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import InputError, Table
from .cases import read_case
from .compare import Comparison, compare
from .runtimes import Arrays, OnnxModel, PaddleModel, brief

# A slip in the original script, which the pickles that people have still carry.
_SPELLINGS = {"chunk_state_c_box": "chunk_state_c_bos", "chunk_state_c_bos": "chunk_state_c_box"}
_DRIFT_ROWS = 20


@dataclasses.dataclass
class Models:
    paddle: PaddleModel
    onnx: OnnxModel
    digest: str
    last_shapes: dict[str, list[tuple[int, ...]]] = dataclasses.field(default_factory=dict)
    """Of the inputs that each side has run on."""

    def output_pairs(self) -> list[tuple[str, str]]:
        """By name; those that are left, by order."""
        spare = iter(name for name in self.onnx.outputs if name not in self.paddle.outputs)
        pairs = [
            (name, name if name in self.onnx.outputs else next(spare, ""))
            for name in self.paddle.outputs
        ]
        return pairs + [("", name) for name in spare]


class Trial:
    def __init__(self, models: Models, carry: Sequence[str], atol: float, rtol: float) -> None:
        self._models, self._tolerances = models, (atol, rtol)
        self._carry = [_carried(rule, models) for rule in carry]
        self._states: tuple[dict[str, np.ndarray], dict[str, np.ndarray]] = ({}, {})
        self.chunks: dict[str, list[Comparison]] = {}
        self.problem: str | None = None
        self.milliseconds = {"paddle": 0.0, "onnxruntime": 0.0}
        self.first_inputs: Arrays | None = None
        """Of the ONNX model, once it has run on them."""

    def run(self, files: Sequence[Path]) -> None:
        paddle, onnx = self._models.paddle, self._models.onnx
        pairs = self._models.output_pairs()
        if set(paddle.inputs) != set(onnx.inputs):
            self.problem = f"the inputs: {sorted(onnx.inputs)} in place of {sorted(paddle.inputs)}"
        elif lone := next(("".join(pair) for pair in pairs if not all(pair)), None):
            self.problem = f"only one of the models has the output {lone}"
        for file in files:
            if self.problem or not self._run_chunk(file, pairs):
                return

    def _run_chunk(self, file: Path, pairs: list[tuple[str, str]]) -> bool:
        """False if states cannot be carried on from here."""
        case, paddle, onnx = read_case(file), self._models.paddle, self._models.onnx
        original_inputs, export_inputs = (
            self._inputs(case | states, file) for states in self._states
        )
        try:
            original = self._timed("paddle", paddle, original_inputs)
        except (ValueError, RuntimeError) as error:
            raise InputError(f"the Paddle model does not run on {file}: {brief(error)}") from error
        try:
            export = self._timed("onnxruntime", onnx, export_inputs)
        except Exception as error:
            self.problem = f"the export does not run on {file.name}: {brief(error)}"
            return False
        self.first_inputs = self.first_inputs or export_inputs
        found = [
            compare(pair, original[pair[0]], export[pair[1]], *self._tolerances) for pair in pairs
        ]
        self.chunks[str(file)] = found
        for (paddle_output, onnx_output), name in self._carry:
            self._states[0][name], self._states[1][name] = (
                original[paddle_output],
                export[onnx_output],
            )
        return all(output.paddle_shape == output.onnx_shape for output in found)

    def _inputs(self, case: Arrays, file: Path) -> Arrays:
        inputs = {}
        for name, dtype in self._models.onnx.inputs.items():
            array = case.get(name, case.get(_SPELLINGS.get(name, name)))
            if array is None:
                raise InputError(
                    f'{file} has no input "{name}" (it has: {", ".join(case)}). Add it'
                )
            if not np.can_cast(array.dtype, dtype, "same_kind"):
                raise InputError(f'"{name}" in {file} is {array.dtype}. Save it as {dtype}')
            inputs[name] = array.astype(dtype, copy=False)
        return inputs

    def _timed(self, side: str, model: PaddleModel | OnnxModel, inputs: Arrays) -> Arrays:
        shapes = [array.shape for array in inputs.values()]
        if self._models.last_shapes.get(side) != shapes:
            model.run(inputs)  # The first run of a shape pays for allocating.
            self._models.last_shapes[side] = shapes
        started = time.perf_counter()
        outputs = model.run(inputs)
        self.milliseconds[side] += 1000 * (time.perf_counter() - started)
        return outputs

    def worst(self) -> list[Comparison]:
        """For each output, the chunk in which it did worst."""
        by_output = zip(*self.chunks.values(), strict=True)
        return [
            max(found, key=lambda c: (bool(c.problem), c.max_abs_error or 0)) for found in by_output
        ]

    def problems(self) -> list[str]:
        return [
            *filter(None, [self.problem]),
            *(f"{c.name}: {c.problem}" for c in self.worst() if c.problem),
        ]

    def report(self) -> dict[str, Any]:
        report = {
            "agrees": not self.problems(),
            "problems": self.problems(),
            "atol": self._tolerances[0],
            "rtol": self._tolerances[1],
            "outputs": [dataclasses.asdict(found) for found in self.worst()],
            "milliseconds": self.milliseconds,
        }
        if self._carry:
            report["drift"] = [
                {
                    "chunk": Path(file).name,
                    "max_abs_error": {c.paddle_output: c.max_abs_error for c in found},
                }
                for file, found in self.chunks.items()
            ]
        return report

    def tables(self) -> list[Table]:
        header = [
            "output",
            "shape",
            "dtype",
            "absolute error",
            "at",
            "relative error",
            "at",
            "verdict",
        ]
        rows = [
            [
                *(c.name, str(tuple(c.paddle_shape)), c.paddle_dtype),
                *(_number(c.max_abs_error), str(c.max_abs_error_at or "-")),
                *(_number(c.max_rel_error), str(c.max_rel_error_at or "-"), c.problem or "agrees"),
            ]
            for c in self.worst()
        ]
        tables = [Table(title="Outputs", header=header, rows=rows)] if rows else []
        if self._carry and rows:
            drift = [
                [Path(file).name, *(_number(c.max_abs_error) for c in found)]
                for file, found in self.chunks.items()
            ]
            shown = drift[::-1][:: -(-len(drift) // _DRIFT_ROWS)][::-1]
            tables.append(
                Table(title="Drift", header=["chunk", *self._models.paddle.outputs], rows=shown)
            )
        return tables


def check_carry(rules: Sequence[str], models: Models) -> None:
    for rule in rules:
        _carried(rule, models)


def _carried(rule: str, models: Models) -> tuple[tuple[str, str], str]:
    output, _, name = rule.rpartition("=")
    name = name if name in models.paddle.inputs else _SPELLINGS.get(name, name)
    pair = next((pair for pair in models.output_pairs() if output and output in pair), None)
    if pair is None or name not in models.paddle.inputs:
        raise InputError(
            f'--carry "{rule}" is not OUTPUT=INPUT. '
            f"The outputs are {', '.join(models.paddle.outputs)}, "
            f"and the inputs {', '.join(models.paddle.inputs)}."
        )
    return pair, name


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2e}"

"""The task."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import NonNegativeFloat

from ...storage.digests import digest_files, signature_of_files
from ...storage.paths import require_file
from .. import Artifact, Input, InputError, Outcome, Record, Rejection, Table, Task, Verdict
from .cases import case_files
from .runtimes import OnnxModel, PaddleModel, onnx_files, slowest_operators
from .trial import Models, Trial, check_carry


class OnnxParity(Task):
    """Check that an ONNX export gives the outputs of its Paddle model."""

    queue = "cpu"
    batch_size = 16

    input_file: Path = Path("static_ds2online_inputs.pickle")
    """A case (.npz, or a pickled dict of arrays), or a folder of cases."""
    model_dir: Path = Path()
    """The folder of the Paddle model."""
    model_prefix: Annotated[str, Input] = "avg_1.jit"
    """Its files' name, without .pdmodel, .json or .pdiparams."""
    onnx_model: Path = Path("model.old.onnx")
    """The export."""
    atol: NonNegativeFloat = 1e-6
    """The absolute tolerance."""
    rtol: NonNegativeFloat = 1e-5
    """The tolerance relative to Paddle's value."""
    carry: tuple[str, ...] = ()
    """OUTPUT=INPUT. The folder is then one stream of chunks, whose states feed forward."""
    output: Path = Path("parity")
    """The folder for the reports and the profile."""

    def _paddle_files(self) -> tuple[Path, Path]:
        programs = [
            self.model_dir / (self.model_prefix + suffix) for suffix in (".json", ".pdmodel")
        ]
        parameters = self.model_dir / f"{self.model_prefix}.pdiparams"
        if not (found := [program for program in programs if program.is_file()]):
            raise InputError(
                f"There is no {programs[1]} or .json. Check --model-dir and --model-prefix."
            )
        require_file(parameters, "--model-prefix")
        return max(found, key=lambda program: program.stat().st_mtime), parameters

    def _digest(self) -> str:
        require_file(self.onnx_model, "--onnx-model")
        files = [*self._paddle_files(), *onnx_files(self.onnx_model)]
        for file in files:
            require_file(file, "--onnx-model and its weights")
        return digest_files(files)

    def records(self) -> Iterator[Record]:
        """The models are inputs here: a new export makes every case pending again."""
        files, models = case_files(self.input_file, skip=self.output), self._digest()
        cases = {self.input_file.name: files}
        if self.input_file.is_dir() and not self.carry:
            cases = {"/".join(file.parts[len(self.input_file.parts) :]): [file] for file in files}
        for number, (key, chunks) in enumerate(cases.items()):
            outputs = [f"{key}.json"] + [f"{key}.profile.json"] * (number == 0)
            yield Record(key, {"models": models, "profile": number == 0}, outputs, files=chunks)

    def load_key(self) -> Any:
        """Raises OSError, a fault of the worker, where the models are not mounted."""
        self.onnx_model.stat()
        files = [*self._paddle_files(), self.onnx_model]
        return [list(map(str, files)), signature_of_files(files)]

    def load(self) -> Models:
        digest = self._digest()
        models = Models(PaddleModel(*self._paddle_files()), OnnxModel(self.onnx_model), digest)
        check_carry(self.carry, models)
        return models

    def process(self, model: Models, batch: list[Record], /) -> Iterator[Outcome]:
        for record in batch:
            if record.data["models"] != model.digest:
                yield Rejection(record, "a model changed during the job. Give the command again")
                continue
            trial = Trial(model, self.carry, self.atol, self.rtol)
            trial.run(record.files)
            report, tables = trial.report(), trial.tables()
            timings = [[side, f"{time:.2f}"] for side, time in trial.milliseconds.items()]
            if record.data["profile"] and trial.first_inputs:
                profile = model.onnx.profile(trial.first_inputs)
                yield Artifact(record, f"{record.key}.profile.json", profile)
                report["slowest_operators"] = slowest = slowest_operators(profile)
                timings += [
                    [f"  {name}, profiled", f"{time:.2f}"] for name, time in slowest.items()
                ]
            tables.append(Table(title="Time", header=["", "ms"], rows=timings))
            yield Artifact(record, f"{record.key}.json", json.dumps(report, indent=2))
            problems = trial.problems()
            summary = "differs in " + "; ".join(problems) if problems else "the export agrees"
            yield Verdict(record, summary, differs=bool(problems), tables=tables)

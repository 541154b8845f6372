"""What each part of `make gpu` needs, so that a machine which lacks something runs the rest."""

import importlib.metadata
import shutil
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
INSTALL = 'pip install ".[audio,images,translate-gpu]" pytest pytest-timeout hypothesis'
CUBLAS = "nvidia-cublas-cu12"
PARTS = {
    "tests": ["pytest", "pytest-timeout", "hypothesis", "psycopg"],
    "texts": ["sentence-transformers"],
    "images": ["pillow"],
    "translate": ["ctranslate2", CUBLAS],
    "transcribe": ["av", "ctranslate2", CUBLAS],
}


def version_of(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def check(*, on_cpu):
    """Print what is missing or too old, and give the parts that cannot run."""
    if not (version_of("batchmill") and version_of("torch")):
        sys.exit(f"batchmill and torch are not both installed. In this folder, run: {INSTALL}")
    extras = PROJECT["optional-dependencies"]
    declared = map(Requirement, [*PROJECT["dependencies"], *extras["audio"], *extras["images"]])
    complaints = [
        f"{each.name} is {version or 'missing'}, and batchmill asks for {each.specifier}."
        for each in declared
        if not each.marker or each.marker.evaluate()
        if not ((version := version_of(each.name)) and each.specifier.contains(version, True))
    ]
    spared = {CUBLAS} if on_cpu else set()
    lacking = {
        part: [name for name in names if name not in spared and not version_of(name)]
        for part, names in PARTS.items()
    }
    lacking["celery"] = [] if shutil.which("redis-server") else ["the program redis-server"]
    left_out = {part for part, names in lacking.items() if names}
    complaints += [f"{part} needs {' and '.join(lacking[part])}." for part in sorted(left_out)]
    if complaints:
        advice = f"The rest runs now. To get the libraries: {INSTALL}"
        print(*complaints, advice, sep="\n", file=sys.stderr)
    return left_out

"""`make gpu`: try the CUDA path, and time it. It needs no network, and installs nothing."""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gpu_needs

HERE = Path(__file__).parent
os.environ["PATH"] += f"{os.pathsep}{HERE.parent}/.services/bin"
sys.path += [str(HERE.parent / "tests"), str(HERE.parent / "examples")]
os.environ["HF_HUB_OFFLINE"] = "1"

# Each contest with the most records that it gets. A slower GPU gets fewer, to keep within the time.
CONTESTS = [
    ("t5-encode, fp32", "t5", "fp32", 20_000),
    ("t5-encode, bf16", "t5", "bf16", 20_000),
    ("embed, texts", "texts", "fp32", 200_000),
    ("embed, images", "images", "fp32", 20_000),
]
FORWARD_SECONDS = 10
TINY_RECORDS = 64
SAMPLE_RECORDS = 4096
BOUNDS = {"fp32": 1e-3, "bf16": 0.2}
HEADER = [
    "",
    "records",
    "batchmill/s",
    "script/s",
    "forward/s",
    "model busy",
    "GPU busy",
    "differs",
]


def main():
    options = parse_options()
    left_out = gpu_needs.check(on_cpu=options.tiny)
    import torch

    from batchmill.cli.terminal import table

    if not (options.tiny or torch.cuda.is_available()):
        sys.exit("torch finds no GPU. To rehearse on the CPU: make gpu ARGS=--tiny")
    device, started = "cuda" if torch.cuda.is_available() else "cpu", time.monotonic()
    options.skip_tests |= "tests" in left_out
    tests_failed = not options.skip_tests and run_tests(device, left_out)
    chosen = [contest for contest in CONTESTS if contest[1] in set(options.only) - left_out]
    with tempfile.TemporaryDirectory(prefix="batchmill-gpu-") as work:
        rows = [try_contest(Path(work), options.tiny, *contest) for contest in chosen]
    print(torch.cuda.get_device_name() if device == "cuda" else "The CPU", end=", ")
    print(f"torch {torch.__version__}, {time.monotonic() - started:.0f} s in all")
    print(*table(HEADER, rows), sep="\n")
    if not options.skip_tests:
        print("Some tests FAILED; see above." if tests_failed else "The tests passed.")
    if left_out:
        print(f"Left out for want of a library or program: {', '.join(sorted(left_out))}.")
    sys.exit(bool(left_out or tests_failed or any("FAILED" in row for row in rows)))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="small models and jobs, on any device")
    parser.add_argument("--skip-tests", action="store_true", help="only the table")
    kinds = list(dict.fromkeys(kind for _, kind, _, _ in CONTESTS))
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds, help="rows of the table")
    return parser.parse_args()


def run_tests(device, left_out):
    command = [sys.executable, "-m", "pytest", "-q", "tests/worker/test_gpu.py", "-m"]
    marks = "cuda" if device == "cuda" else "not cuda"
    chosen = " and ".join(f"not {part}" for part in left_out)  # The tests are named after them.
    return subprocess.run([*command, marks, "-k", chosen], cwd=HERE.parent).returncode


def try_contest(work, tiny, name, *contest):
    """Time on a GPU is scarce, so one failure does not keep the others from running."""
    try:
        return [name, *run_contest(work, tiny, *contest)]
    except Exception as error:
        print(f"{name} failed: {error!r}", file=sys.stderr)
        return [name, "FAILED", *["-"] * (len(HEADER) - 2)]


def run_contest(work, tiny, kind, precision, most):
    import random_models
    from encoders import Contest

    model = work / kind
    if not model.exists():
        makers = {"t5": random_models.t5, "texts": random_models.bert, "images": random_models.clip}
        makers[kind](model, tiny=tiny)

    def contest_of(count):
        return Contest(work, kind, make_input(work / "input", kind, count), model, precision)

    bare_rate = contest_of(TINY_RECORDS if tiny else SAMPLE_RECORDS).bare_rate()
    count = TINY_RECORDS if tiny else min(most, int(bare_rate * FORWARD_SECONDS))
    contest = contest_of(count)
    with sampling_the_gpu() as samples:
        ours = contest.batchmill()
    theirs, difference = contest.script(), contest.worst_difference()
    assert difference < BOUNDS[precision], f"the outputs differ by {difference:.2g}"
    rates = (count, count / ours.seconds, count / theirs.seconds, bare_rate)
    shares = (contest.status["model_busy"], statistics.mean(samples) / 100 if samples else None)
    return [
        *(f"{rate:,.0f}" for rate in rates),
        *("-" if share is None else f"{share:.0%}" for share in shares),
        f"{difference:.0e}",
    ]


def make_input(folder, kind, count):
    from inputs import Inputs

    shutil.rmtree(folder, ignore_errors=True)
    if kind == "images":
        Inputs(None).images(folder, count)
        return folder
    return Inputs(None).caption_folder(folder, Inputs(None).long_captions(count))


@contextlib.contextmanager
def sampling_the_gpu():
    """nvidia-smi's utilization in percent, from the first work that it sees to the last."""
    samples = []
    if not shutil.which("nvidia-smi"):
        yield samples
        return
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "200"]
    with subprocess.Popen(["nvidia-smi", "-i", gpu, *query], stdout=subprocess.PIPE) as sampler:
        try:
            yield samples
        finally:
            sampler.terminate()
        found = [int(word) for word in sampler.stdout.read().split() if word.isdigit()]
    if busy := [index for index, percent in enumerate(found) if percent]:
        samples += found[busy[0] : busy[-1] + 1]


if __name__ == "__main__":
    main()

"""`make soak`: random faults on running jobs, after which nothing may be lost, corrupt or stale.

The seed fixes the order of the faults and their targets, not the instants at which they land.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from unittest import mock

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import soak_runs  # noqa: E402
import soak_workers  # noqa: E402
from harness import Mill  # noqa: E402
from services import S3, Postgres, Redis  # noqa: E402

# The share of the faults that each way, place and workload gets. The slow ones get fewer.
WAYS = {"runs": 0.98, "workers": 0.02}
PLACES = {"sqlite": 0.6, "postgres": 0.32, "bucket": 0.08}
SHARES = {"files": 0.2, "shards": 0.2, "tables": 0.12, "chains": 0.07, "sql": 0.15}
SHARES |= {soak_runs.NUMBERED + name: 0.05 for name in ("files", "shards", "tables")}
SHARES |= {soak_runs.PARQUET + "tables": 0.08, soak_runs.PARQUET + "chains": 0.03}
KINDS = {"runs": soak_runs.WEIGHTS, "workers": soak_workers.WEIGHTS}


def soak(folder, way, workload, place, faults, seed, kinds=None):
    """`place` is a SQLite or PostgreSQL ledger with a local output, or the latter with a bucket."""
    started, seed = time.monotonic(), f"{seed} {workload} {place}"
    with contextlib.ExitStack() as stack:
        postgres = None if place == "sqlite" else stack.enter_context(Postgres())
        s3 = stack.enter_context(S3()) if place == "bucket" else None
        url = postgres.new_database() if postgres else f"sqlite:///{folder}/ledger.sqlite"
        mill = stack.enter_context(Mill(folder, url))
        settings = (s3.settings if s3 else {}) | {"TOY_SIGNS": str(mill.signs)}
        settings["XDG_STATE_HOME"] = mill.settings["XDG_STATE_HOME"]
        stack.enter_context(mock.patch.dict(os.environ, settings))
        output = f"{s3.new_bucket()}/out" if s3 else str(mill.output)
        if workload == "sql":
            mill.output.mkdir()
            output = postgres.new_database() if postgres else output
        if way == "runs":
            trial = soak_runs.RunSoak(workload, output, mill, seed)
        else:
            redis = stack.enter_context(Redis())
            trial = soak_workers.WorkerSoak(workload, output, mill, redis, postgres, seed)
        counts = trial.run(faults, [kind for kind in KINDS[way] if not kinds or kind in kinds])
    return {
        "faults": dict(counts),
        "kills_at_failpoints": dict(trial.kills),
        "rests": trial.rests,
        "seconds": round(time.monotonic() - started),
        "seconds_to_recover": {
            name: {"median": round(statistics.median(times), 2), "worst": round(max(times), 2)}
            for name, times in getattr(trial, "recoveries", {}).items()
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=10_000, help="over all parts")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--workloads", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--places", nargs="+", choices=PLACES, default=list(PLACES))
    parser.add_argument("--kinds", nargs="+", choices=KINDS["runs"] | KINDS["workers"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=4, help="how many soaks run side by side")
    parser.add_argument("--keep", type=Path, help="a new folder to work in, which is kept")
    options = parser.parse_args()
    parts = itertools.product(options.ways, options.workloads, options.places)
    shares = {
        (way, workload, place): WAYS[way] * SHARES[workload] * PLACES[place]
        for way, workload, place in parts
        if (workload, place) != ("sql", "bucket")
        and (way == "runs" or not workload.startswith((soak_runs.NUMBERED, soak_runs.PARQUET)))
        and (not options.kinds or KINDS[way].keys() & options.kinds)
    }
    with (
        tempfile.TemporaryDirectory(prefix="batchmill-soak-") as work,
        ProcessPoolExecutor(options.at_once, max_tasks_per_child=1) as pool,
    ):
        soaks = {}
        for part, share in sorted(shares.items(), key=lambda each: -each[1]):  # Long ones first.
            (folder := Path(options.keep or work, "-".join(part))).mkdir(parents=True)
            faults = math.ceil(options.faults * share / sum(shares.values()))
            future = pool.submit(soak, folder, *part, faults, options.seed, options.kinds)
            soaks[future] = folder.name
        for ended in as_completed(soaks):
            if error := ended.exception():
                print(soaks[ended], "FAILED", *traceback.format_exception(error), flush=True)
            else:
                print(soaks[ended], json.dumps(ended.result()), flush=True)
    sys.exit(any(ended.exception() for ended in soaks))


if __name__ == "__main__":
    main()

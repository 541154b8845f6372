"""`make bench`: run the benchmarks in turn, and keep their figures in results.json."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path += [str(HERE.parent / "tests"), str(HERE.parent / "examples")]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def main():
    import engine
    import workloads
    from inputs import Inputs

    benchmarks = {
        function.__name__: function
        for function in [
            *(workloads.t5_small, workloads.t5_large, workloads.dna, workloads.siglip),
            *(workloads.translate, workloads.embed),
            *(engine.celery, engine.million, engine.flat, engine.overlap, engine.commits),
        ]
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(benchmarks)}")
    parser.add_argument("--data", type=Path, help="a folder of real inputs (docs/performance.md)")
    parser.add_argument("--scale", type=float, default=1, help="shrink the jobs, and keep nothing")
    options = parser.parse_args()
    if unknown := set(options.names) - set(benchmarks):
        parser.error(f"there is no benchmark {min(unknown)}")
    kept = HERE / "results.json"
    for name in options.names or benchmarks:
        with tempfile.TemporaryDirectory(prefix="batchmill-bench-") as work:
            result = benchmarks[name](Path(work), Inputs(options.data), options.scale)
        print(name, json.dumps(result), flush=True)
        if options.scale == 1:
            results = json.loads(kept.read_text()) if kept.exists() else {}
            kept.write_text(json.dumps(results | {name: result}, indent=2) + "\n")


if __name__ == "__main__":
    main()

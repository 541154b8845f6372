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
LEAST_SCALE = 0.01


def main():
    import chains
    import duplicates
    import engine
    import functions
    import language_models
    import shards
    import sql_tables
    import stages
    import workloads
    from inputs import Inputs

    benchmarks = {
        function.__name__: function
        for function in [
            *(workloads.t5_small, workloads.t5_large, workloads.t5_limit, workloads.dna),
            *(workloads.siglip, workloads.translate, workloads.embed, workloads.parity),
            *(engine.celery, engine.million, engine.flat, engine.overlap, engine.commits),
            engine.many_jobs,
            *(stages.helpers, stages.child_cpu, stages.photographs),
            *(shards.texts, shards.rows, shards.bulk),
            *(functions.function, functions.cheap_function, functions.speech),
            *(chains.chain, chains.cheap_chain),
            *(language_models.full_server, language_models.resident),
            *(sql_tables.sql_vectors, sql_tables.edited_document),
            duplicates.minhash,
        ]
    }
    options = parse_options(benchmarks)
    kept = HERE / "results.json"
    for name in options.names or benchmarks:
        print(f"{name}:", flush=True)
        inputs = Inputs(options.data)
        with tempfile.TemporaryDirectory(prefix="batchmill-bench-") as work:
            result = benchmarks[name](Path(work), inputs, options.scale)
        show({"inputs": "real" if inputs.are_real else "made up", **result})
        if options.scale == 1 and inputs.are_real:
            results = json.loads(kept.read_text()) if kept.exists() else {}
            kept.write_text(json.dumps(results | {name: result}, indent=2) + "\n")


def parse_options(names):
    listed = ", ".join(names)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {listed}")
    parser.add_argument(
        "--data", type=Path, help="a folder of real inputs (docs/reference/performance.md)"
    )
    parser.add_argument("--scale", type=float, default=1, help="shrink the jobs, and keep nothing")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"there is no benchmark {min(unknown)}. Choose from {listed}.")
    if options.data and not options.data.is_dir():
        parser.error(f"{options.data} is not a folder. Check DATA, or leave it out.")
    if not options.scale >= LEAST_SCALE:
        parser.error(f"--scale {options.scale} leaves too few records. Give {LEAST_SCALE} or more.")
    return options


def show(result, indent="  "):
    for name, value in result.items():
        if not isinstance(value, dict):
            print(f"{indent}{name}: {value}", flush=True)
        elif any(isinstance(inner, dict) for inner in value.values()):
            print(f"{indent}{name}:")
            show(value, indent + "  ")
        else:
            show({name: ", ".join(f"{key} {inner}" for key, inner in value.items())}, indent)


if __name__ == "__main__":
    main()

"""A user's script, written against the second release. It must never need an edit.

It runs each kind of output into a folder, and prints how many rows each computed. With `half`, it
stops each job half way.
"""

import contextlib
import json
import sys

from function_tasks import double, draw, wide

from batchmill import api

folder, is_halved = sys.argv[1], "half" in sys.argv
TASKS = {
    "table": draw(input="rows.jsonl", output=f"{folder}/table.parquet"),
    "csv": draw(input="rows.jsonl", output=f"{folder}/table.csv"),
    "shards": draw(
        input="rows.jsonl", output=f"{folder}/shards", shard_size=4, keep_columns=["text"]
    ),
    "files": draw(input="rows.jsonl", output=f"{folder}/files/{{id}}.json"),
    "arrays": wide(input="rows.jsonl", output=f"{folder}/arrays", shard_size=4),
    "numbered": wide(input="lines.txt", output=f"{folder}/numbered", shard_size=4),
    "chain": double(
        input=draw(input="rows.jsonl", output=f"{folder}/first", shard_size=4),
        output=f"{folder}/chain.jsonl",
    ),
}


def stop_half_way(status):
    if is_halved and status.computed >= 6:
        raise KeyboardInterrupt


computed = {}
for name, task in TASKS.items():
    with contextlib.suppress(KeyboardInterrupt):
        job = api.run(task, workers=0, batch_size=is_halved or None, on_progress=stop_half_way)
        assert job.outcome.exit_code == 0 and not job.verify().damaged
        computed[name] = job.outcome.computed
print(json.dumps(computed))

"""A user's script, written against the first release. It must never need an edit.

`begin` finishes one job of each kind, leaves its twin half done, and is killed in a last one.
`finish` gives the same jobs again, and prints what became of each.
"""

import contextlib
import json
import os
import sys

from user_tasks import Upper, UpperLines

from batchmill import api
from batchmill.tasks.ct2.translate import Translate
from batchmill.tasks.encoders.t5 import T5Encode

T5 = {"input": ["rows.jsonl"], "model": "google/flan-t5-small", "device": "cpu"}
GERMAN = {"model": "google-t5/t5-small", "prefix": "translate English to German: "}
HALF = 6


def tasks_into(folder):
    return [
        Upper(input="lines.txt", output=f"{folder}/{folder}-files"),
        UpperLines(input="lines.txt", output=f"{folder}/lines/{folder}.txt"),
        T5Encode(**T5, output=f"{folder}/states"),
        T5Encode(**T5, output=f"{folder}/shards", format="parquet", shard_size=4),
        Translate(**GERMAN, input="lines.txt", output=f"{folder}/german/de.txt", device="cpu"),
    ]


def stop_half_way(status):
    if status.done >= HALF:
        raise KeyboardInterrupt


def begin():
    print(api.__file__, flush=True)
    for task in tasks_into("finished"):
        assert api.run(task, workers=0).outcome.exit_code == 0
    for task in tasks_into("halved"):
        with contextlib.suppress(KeyboardInterrupt):
            api.run(task, workers=0, batch_size=1, on_progress=stop_half_way)
    os.environ["DIE_AT"] = f"I have {100 + HALF} books."
    api.run(Upper(input="lines.txt", output="killed"), workers=0, batch_size=1)


def finish():
    found = {}
    for name, tasks in {
        "finished": tasks_into("finished"),
        "halved": tasks_into("halved"),
        "killed": [Upper(input="lines.txt", output="killed")],
    }.items():
        jobs = [api.run(task, workers=0) for task in tasks]
        assert all(job.outcome.exit_code == 0 and not job.verify().damaged for job in jobs)
        assert all(api.plan(task).to_run == 0 for task in tasks)
        assert jobs[0].results().notes == {"lines upper-cased": 2 * HALF}
        found[name] = [[job.id, job.outcome.done, job.outcome.computed] for job in jobs]
    print(json.dumps(found))


if __name__ == "__main__":
    {"begin": begin, "finish": finish}[sys.argv[1]]()

"""The usual way with Celery: a task per record writes the file and a row, and syncs neither."""

import functools
import json
import os
import sqlite3
import sys
import time
from pathlib import Path

from celery import Celery

app = Celery("plain", broker=os.environ["BATCHMILL_BROKER"])
app.conf.task_ignore_result = True
WORK = Path(os.environ["PLAIN_FOLDER"])


@functools.cache
def database():
    connection = sqlite3.connect(WORK / "done.sqlite", timeout=60, isolation_level=None)
    connection.execute("PRAGMA journal_mode = wal")
    connection.execute("PRAGMA synchronous = off")
    connection.execute("CREATE TABLE IF NOT EXISTS done (key TEXT PRIMARY KEY)")
    return connection


@app.task(name="write")
def write(key, caption):
    (WORK / "out" / f"{key}.bin").write_bytes(caption.encode().ljust(1024))
    database().execute("INSERT INTO done VALUES (?)", [key])


if __name__ == "__main__":
    rows = json.loads(Path(sys.argv[1]).read_text())
    database()
    for row in rows:
        write.delay(row["segment_id"], row["caption"])
    while database().execute("SELECT count(*) FROM done").fetchone()[0] < len(rows):
        time.sleep(0.05)

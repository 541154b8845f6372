"""The jobs of the soak, and how to read and judge their outputs without batchmill."""

import csv
import io
import json

import chain_tasks
import pyarrow.parquet
from staged_tasks import Staged, StagedShards

from batchmill.tasks.contract.task import steps_before


class Workload:
    """Jobs on a dictionary of texts. `rows.jsonl` holds them all, and two other files some."""

    records: int
    forms: list[str]
    """Of the texts. Each gets a number of its own, so that no two versions are alike."""
    tables = ()
    """The outputs that follow the input exactly, with no need to prune."""
    queues, has_helpers, has_files = "cpu", False, False
    is_sql = False

    def write_inputs(self, folder, texts):
        """A third of the ids are in both `left` and `right`, so that their jobs overlap."""
        for name, thirds in {"rows": (0, 1, 2), "left": (0, 1), "right": (1, 2)}.items():
            rows = [
                {"id": k, "text": text} for k, text in texts.items() if int(k[1:]) % 3 in thirds
            ]
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def tasks(self, folder, output):
        raise NotImplementedError

    def rows_in(self, name, content):
        """A file's rows, as dictionaries with an id."""
        if name.endswith(".parquet"):
            return pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist()
        if name.endswith(".csv"):
            return list(csv.DictReader(io.StringIO(content.decode())))
        if name.endswith(".json"):
            return [{"id": name.rpartition("/")[2].removesuffix(".json"), **json.loads(content)}]
        return list(map(json.loads, content.splitlines()))

    def results_of(self, key, text):
        """The widest rows that one version of a record gives. A row in a file is part of one."""
        return [{"id": key, "loud": text.upper()}]


class Files(Workload):
    """Two jobs that overlap write a file per record into one folder, through helpers."""

    records, forms = 160, ["slow 0.004{:07}"]
    has_helpers = has_files = True

    def tasks(self, folder, output):
        return [Staged(input=folder / f"{side}.jsonl", output=output) for side in ("left", "right")]

    def rows_in(self, name, content):
        return [{"id": name.removesuffix(".txt"), "loud": content.decode()}]


class Shards(Workload):
    """Two jobs that overlap write one folder of shards, through helpers."""

    records, forms, has_helpers = Files.records, Files.forms, True

    def tasks(self, folder, output):
        inputs = (folder / "left.jsonl", folder / "right.jsonl")
        return [StagedShards(input=input_, output=output, rows=20) for input_ in inputs]

    def rows_in(self, name, content):
        _label, *rows = map(json.loads, content.splitlines())
        return [{"id": key, "loud": loud} for key, loud in rows]


class Tables(Workload):
    """A function that drops some rows writes a Parquet table, and a CSV file in a second job."""

    records, forms = 160, ["slow {}", " {} ", "{}", 'a, "{}"', "drop {}"]
    tables = ("clean.parquet", "left.csv")

    def tasks(self, folder, output):
        return [
            chain_tasks.clean(input=folder / "rows.jsonl", output=f"{output}/clean.parquet"),
            chain_tasks.clean(input=folder / "left.jsonl", output=f"{output}/left.csv"),
        ]

    def results_of(self, key, text):
        return [] if "drop" in text else [{"id": key, "text": text, "clean": text.strip()}]


class Chains(Workload):
    """Two chains that share steps, and drop, split and join rows into every kind of output."""

    records, forms = 40, ["slow {}", "{}|b", "a|{}|c", "drop {}"]
    queues, tables = "cpu,other", ("lengths.parquet", "all.jsonl")

    def tasks(self, folder, output):
        joined = chain_tasks.chain(folder, output=output)
        pieces = steps_before(steps_before(joined)[0])[0]
        return [chain_tasks.loud(input=pieces, output=f"{output}/other"), joined]

    def results_of(self, key, text):
        pieces = chain_tasks.expected({key: text})
        return [*pieces, *(piece | {"id": key} for piece in pieces[:1])]


class Sql(Workload):
    """A function keeps one SQL table, and a chain that splits rows keeps another."""

    records, forms = 80, Chains.forms
    is_sql, tables = True, ("clean", "loud")

    def tasks(self, folder, output):
        """`output` is a folder for a SQLite file, or the URL of a PostgreSQL database."""
        url = database_at(output)
        between = f"{folder}/between" if url == output else f"{output}/between"
        pieces = chain_tasks.sift(input=folder / "left.jsonl", output=between, shard_size=8)
        kept = ("text", "piece", "source_id")
        return [
            chain_tasks.clean(input=folder / "rows.jsonl", output=f"{url}#clean", shard_size=8),
            chain_tasks.loud(input=pieces, output=f"{url}#loud", keep_columns=kept, shard_size=8),
        ]

    def results_of(self, key, text):
        return Chains().results_of(key, text)


def database_at(output):
    return output if output.startswith("postgres") else f"sqlite:///{output}/app.db"


WORKLOADS = {
    "files": Files(),
    "shards": Shards(),
    "tables": Tables(),
    "chains": Chains(),
    "sql": Sql(),
}

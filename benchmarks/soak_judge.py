"""The soak's verdict, which comes from the outputs alone."""

import collections
import shutil

import fsspec
from databases import Database
from soak_workloads import database_at

from batchmill import api


class Judge:
    def __init__(self, workload, folder, output):
        self._workload, self._folder, self._output = workload, folder, output
        self._results = collections.defaultdict(list)
        self.rests = 0

    def note_version(self, key, text):
        for result in self._workload.results_of(key, text):
            self._results[result["id"]].append(result)

    def check_in_flight(self, done):
        """Every visible file is whole, and each of its rows is of one version of its record.

        `done` gives the texts of the records whose latest result must be there.
        """
        found = self._read(self._output)
        for place, rows in found.items():
            for row in rows:
                versions = self._results[row["id"]]
                assert any(row.items() <= each.items() for each in versions), (place, row)
        by_id = {row["id"]: row for rows in found.values() for row in rows}
        for key, text in done.items():
            wanted = self._workload.results_of(key, text)
            assert [by_id.get(key)] == wanted, f"{key} is done, but has {by_id.get(key)}"
        return found

    def run_undisturbed(self, texts):
        """The rows that the jobs give with no fault, in a folder and a ledger of their own."""
        self.rests += 1
        fresh = self._folder / "undisturbed"
        shutil.rmtree(fresh, ignore_errors=True)
        ledger = fresh / f"ledger-{self.rests}.sqlite"
        for task in self._workload.tasks(self._folder, str(fresh / "out")):
            api.run(task, ledger=ledger, workers=0, helpers=0, overwrite=True)
        wanted = self._read(str(fresh / "out"))
        keys = {row["id"].partition("#")[0] for rows in wanted.values() for row in rows}
        assert keys == {key for key, text in texts.items() if self._workload.results_of(key, text)}
        return wanted

    def compare(self, undisturbed, *, is_pruned):
        """Until the next scan, files and shards may hold what was in flight as its record left."""
        found = self.check_in_flight({})
        for place in sorted({*found, *undisturbed}):
            ours, theirs = found.get(place, []), undisturbed.get(place, [])
            if not (is_pruned or place in self._workload.tables):
                ids = {row["id"] for row in theirs}
                ours = [row for row in ours if row["id"] in ids]
            assert ours == theirs, (
                f"{place} has {len(ours)} rows for {len(theirs)}. "
                f"It lacks {[row for row in theirs if row not in ours][:3]}, "
                f"and has {[row for row in ours if row not in theirs][:3]}."
            )

    def visible_files(self):
        return _visible_files(self._output)

    def hidden_files(self):
        return [name for name in _all_files(self._output) if "/." in name]

    def delete(self, names):
        files, root = _open(self._output)
        for name in names:
            files.rm_file(f"{root}/{name}")

    def _read(self, output):
        """The rows of each file. Those of a folder of shards come together, sorted by id."""
        files, root = _open(output)
        paths = [f"{root}/{name}" for name in _visible_files(output)]
        contents = files.cat_ranges(paths, None, None) if paths else []
        found = collections.defaultdict(list)
        for path, content in zip(paths, contents, strict=True):
            if isinstance(content, FileNotFoundError):  # It has gone since the listing.
                continue
            name = path.removeprefix(f"{root}/")
            folder, is_shard, _ = name.partition("part-")
            found[f"{folder}part-*" if is_shard else name] += self._workload.rows_in(name, content)
        for place, rows in found.items():
            if place.endswith("part-*"):
                rows.sort(key=lambda row: row["id"])
        return found


class SqlJudge(Judge):
    """Its files are tables."""

    def check_in_flight(self, done):
        """No record is half replaced."""
        found, pieces = super().check_in_flight(done), collections.defaultdict(list)
        for row in found.get("loud", ()):
            pieces[row["source_id"]].append(row)
        for key, rows in pieces.items():
            whole = self._workload.results_of(key, rows[0]["text"])[:-1]
            assert len(rows) == len(whole) and len({row["text"] for row in rows}) == 1, rows
        return found

    def visible_files(self):
        return self._tables_in(Database(database_at(self._output)))

    def hidden_files(self):
        return []

    def delete(self, names):
        """One table goes, and the other loses rows."""
        changes = ("DROP TABLE {}", "DELETE FROM {} WHERE id LIKE 'r1%'")
        Database(database_at(self._output))(*map(str.format, changes, names))

    def _tables_in(self, database):
        query = "SELECT tablename AS name FROM pg_tables"
        listed = database(query if database.is_postgres else "SELECT name FROM sqlite_master")
        return sorted({row["name"] for row in listed} & {*self._workload.tables})

    def _read(self, output):
        database = Database(database_at(output))
        return {
            name: sorted(database(f"SELECT * FROM {name}"), key=lambda row: row["id"])
            for name in self._tables_in(database)
        }


def _open(output):
    return fsspec.url_to_fs(output, use_listings_cache=False)


def _all_files(output):
    files, root = _open(output)
    # A store may list its folders too.
    return [
        path.removeprefix(root) for path in files.find(root) if path[-1] != "/" and path != root
    ]


def _visible_files(output):
    names = _all_files(output)
    # A failed record's old result goes to `<output>.outdated`, and engine files are hidden.
    return sorted(name[1:] for name in names if "/." not in name and ".outdated" not in name)

"""The verdict on jobs of Celery workers, which comes from the outputs alone."""

import collections
import shutil

from soak_outputs import Files, Tables

from batchmill import api


class Judge:
    def __init__(self, workload, folder, output):
        self._workload, self._folder = workload, folder
        self.output = self._reader_of(output)
        self._results = collections.defaultdict(list)
        self.rests = 0

    def note_version(self, key, text):
        for result in self._workload.results_of(key, text):
            self._results[result["id"]].append(result)

    def check_in_flight(self, done):
        """Every visible file is whole, and each of its rows is of one version of its record.

        `done` gives the texts of the records whose latest result must be there.
        """
        found = self.output.read()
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
        wanted = self._reader_of(str(fresh / "out")).read()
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

    def _reader_of(self, output):
        return Files(self._workload, output)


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

    def _reader_of(self, output):
        return Tables(output, self._workload.tables)

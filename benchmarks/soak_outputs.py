"""Reading and damaging the soak's outputs, without batchmill."""

import collections

import fsspec
from databases import Database
from soak_workloads import database_at


class Files:
    def __init__(self, workload, output):
        self._workload = workload
        self._files, self._root = fsspec.url_to_fs(output, use_listings_cache=False)

    def names(self):
        # A failed record's old result goes to `<output>.outdated`, and engine files are hidden.
        return sorted(n[1:] for n in self._all() if "/." not in n and ".outdated" not in n)

    def hidden_names(self):
        return [name for name in self._all() if "/." in name]

    def _all(self):
        # A store may list its folders too.
        found = (path.removeprefix(self._root) for path in self._files.find(self._root))
        return [name for name in found if name and name[-1] != "/"]

    def delete(self, names):
        for name in names:
            self._files.rm_file(f"{self._root}/{name}")

    def read(self):
        """The rows of each file. Those of a folder of shards come together, sorted by id."""
        names, found = self.names(), collections.defaultdict(list)
        paths = [f"{self._root}/{name}" for name in names]
        contents = self._files.cat_ranges(paths, None, None) if paths else []
        for name, content in zip(names, contents, strict=True):
            if isinstance(content, FileNotFoundError):  # It has gone since the listing.
                continue
            folder, is_shard, _ = name.partition("part-")
            found[f"{folder}part-*" if is_shard else name] += self._workload.rows_in(name, content)
        for place, rows in found.items():
            if place.endswith("part-*"):
                rows.sort(key=lambda row: row["id"])
        return found


class Tables:
    def __init__(self, output, names):
        self._database, self._wanted = Database(database_at(output)), set(names)

    def names(self):
        query = "SELECT tablename AS name FROM pg_tables"
        query = query if self._database.is_postgres else "SELECT name FROM sqlite_master"
        return sorted({row["name"] for row in self._database(query)} & self._wanted)

    def hidden_names(self):
        return []

    def delete(self, names):
        """The first table goes, and the second loses rows."""
        changes = ("DROP TABLE {}", "DELETE FROM {} WHERE id LIKE 'r1%'")
        self._database(*map(str.format, changes, names))

    def read(self):
        return {
            name: sorted(self._database(f"SELECT * FROM {name}"), key=lambda row: row["id"])
            for name in self.names()
        }

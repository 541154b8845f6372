"""A user's database, read and changed without batchmill."""

import contextlib
import sqlite3

import apsw
import numpy as np
import psycopg
import sqlite_vec


class Database:
    def __init__(self, url):
        self.url, self.is_postgres = url, url.startswith("postgres")

    def connect(self):
        if self.is_postgres:
            return psycopg.connect(self.url, autocommit=True)
        return sqlite3.connect(
            self.url.removeprefix("sqlite:///"), timeout=60, isolation_level=None
        )

    def __call__(self, *statements):
        """The rows of the last statement, as dicts."""
        with contextlib.closing(self.connect()) as connection:
            for statement in statements:
                found = connection.execute(statement)
            names = [column[0] for column in found.description or ()]
            return [dict(zip(names, row, strict=True)) for row in (found if names else ())]

    def rows(self, table):
        return {row.pop("id"): row for row in self(f"SELECT * FROM {table}")}

    def vector(self, cell):
        return (
            np.array(cell[1:-1].split(","), "f4")
            if self.is_postgres
            else np.frombuffer(cell, "<f4")
        )

    def nearest(self, table, vector):
        distance = "embedding <=> %s::vector"
        if self.is_postgres:
            connection = self.connect()
        else:  # Some builds of Python's own sqlite3 cannot load extensions.
            connection = apsw.Connection(self.url.removeprefix("sqlite:///"))
            connection.enable_load_extension(True)
            connection.load_extension(sqlite_vec.loadable_path())
            distance = "vec_distance_cosine(embedding, ?)"
        with contextlib.closing(connection):
            query = f"SELECT id, text, page FROM {table} ORDER BY {distance} LIMIT 1"
            return connection.execute(query, [str(vector.tolist())]).fetchone()

    def log_changes(self, table):
        """From now on, the table `log` gets the id of each row that is written or deleted."""
        self("CREATE TABLE log (id text)")
        for event, row in {"INSERT": "NEW", "UPDATE": "NEW", "DELETE": "OLD"}.items():
            body = f"INSERT INTO log VALUES ({row}.id);"
            action = f"BEGIN {body} END"
            if self.is_postgres:
                function = f"CREATE FUNCTION on_{event}() RETURNS trigger LANGUAGE plpgsql"
                self(f"{function} AS $$BEGIN {body} RETURN NULL; END$$")
                action = f"EXECUTE FUNCTION on_{event}()"
            self(f"CREATE TRIGGER on_{event} AFTER {event} ON {table} FOR EACH ROW {action}")

    def changed(self):
        ids = sorted(row["id"] for row in self("SELECT id FROM log"))
        self("DELETE FROM log")
        return ids

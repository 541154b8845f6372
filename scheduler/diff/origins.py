"""Where a record's files can be had without computing them."""

import collections
import functools
from collections.abc import Sequence

from ...db import Ledger, artifacts, records, scans, stored_files
from ...db.records import output_paths
from ...db.schema import State
from ...outputs.known import output_at
from ...results.content import content_of
from ...results.files import Copy, Origin
from ...storage.scratch import Scratch
from ..job_spec import JobSpec
from .findings import Finding, Reason
from .freshness import Root


class FileOrigins:
    def __init__(self, ledger: Ledger, spec: JobSpec, job_id: int) -> None:
        self._ledger, self._spec, self._job_id = ledger, spec, job_id
        self._lender = spec.settings.reuse and ledger.read(output_at, spec.settings.reuse)
        self._store_of = functools.cache(functools.partial(ledger.read, scans.store_of))
        self._firsts = Scratch(3)
        self.shares_results = spec.task.is_pure and not spec.task.finds_repeats

    @property
    def looks_elsewhere(self) -> bool:
        """Whether even a record that is new to an empty output may have an origin."""
        return self.shares_results or bool(self._lender)

    def has_stored_files(self, root: Root) -> bool:
        return bool(root.id and self._store_of(root.id))

    def find(self, findings: Sequence[Finding], root: Root) -> None:
        def lacking() -> list[Finding]:
            return [
                f
                for f in findings
                if f.reason and not (f.is_copy or f.entry.problem)
                if not (self._spec.settings.adopt and f.reason == Reason.UNKNOWN_FILE)
            ]

        if self.has_stored_files(root) and lacking():
            self._find_in_store(lacking(), root)
        if self._lender and lacking():
            self._find_in_other_output(lacking())
        if self.shares_results:
            self._find_twins(findings, lacking(), root)

    def _set(self, finding: Finding, origin: Origin) -> None:
        finding.is_copy = True
        finding.origin = origin._replace(may_overwrite=self._spec.settings.overwrite)

    def _find_in_store(self, findings: Sequence[Finding], root: Root) -> None:
        stored, store = collections.defaultdict(list), self._store_of(root.id or 0) or ""
        keys = [finding.entry.key for finding in findings]
        for file in self._ledger.read(stored_files.of_keys, root.id or 0, keys):
            stored[file.key, file.digest, file.recipe].append(file)
        for finding in findings:
            entry, row = finding.entry, finding.row
            if not (files := stored.get((entry.key, entry.digest, self._spec.recipe))):
                continue
            # Only the record's own row tells whether files that it did not declare are missing.
            needed = set(output_paths(entry.outputs))
            if row and row.digest == entry.digest and row.state in (State.DONE, State.GONE):
                needed.update(output_paths(row.outputs))
            if needed and needed <= {file.path for file in files}:
                copies = [Copy(file.path, store, file.name, file.checksum) for file in files]
                self._set(finding, Origin(copies, files[0].result, is_moved=True))

    def _find_in_other_output(self, findings: Sequence[Finding]) -> None:
        assert self._lender
        ledger, lender = self._ledger, self._lender
        paths = {finding.entry.key: finding.entry.outputs for finding in findings}
        for job_id in ledger.read(lender.job_ids):
            rows = ledger.read(records.by_key, job_id, list(paths))
            paths |= {key: row.outputs for key, row in rows.items() if row.state == State.DONE}
        known = ledger.read(
            artifacts.at, lender.root_id, [p for each in paths.values() for p in output_paths(each)]
        )
        for finding in findings:
            entry, theirs = finding.entry, output_paths(paths[finding.entry.key])
            wanted = (entry.digest, self._spec.recipe)
            files = [
                known[p]
                for p in theirs
                if p in known and (known[p].digest, known[p].recipe) == wanted
            ]
            if files and len(files) == len(theirs) and {*output_paths(entry.outputs)} <= {*theirs}:
                copies = [Copy(f.path, lender.location, f.path, f.checksum) for f in files]
                self._set(finding, Origin(copies, files[0].result, is_moved=False))

    def _find_twins(
        self, findings: Sequence[Finding], lacking: Sequence[Finding], root: Root
    ) -> None:
        """Of equal records with one file each, the first is computed, unless one is current."""
        current = [finding for finding in findings if not finding.reason]
        single = [f for f in (*current, *lacking) if f.entry.declared == 1]
        contents = [content_of(self._spec.task, finding.entry) for finding in single]
        self._firsts.add(
            (content, f.entry.key, f.entry.digest, f.entry.outputs)
            for content, f in zip(contents, single, strict=True)
        )
        firsts = self._firsts.get(contents)
        for content, finding in zip(contents, single, strict=True):
            key, digest, path = firsts[content]
            if finding.reason and key != finding.entry.key:
                copy = Copy(finding.entry.outputs or "", root.location, path, None)
                self._set(finding, Origin([copy], None, is_moved=False, twin=(key, digest)))

"""The end of an attempt: make its files durable, check its token, rename them, and commit."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from sqlalchemy import Connection

from ...common.errors import JobError
from ...common.failpoints import Failpoint
from ...db import artifacts, attempts, packs, scans, stored_files
from ...db import records as ledger_records
from ...db.artifacts import Reservation
from ...db.attempts import Ending, Report
from ...db.records import output_paths
from ...db.rows import ArtifactRow
from ...db.schema import COUNTED, State
from ...results.files import copy_to_store
from ...results.notes import differs
from ...scheduler.status.model_use import Stage
from ...scheduler.status.status import is_live_scan
from ...storage.digests import signature_of_files
from ...storage.paths import is_url, remap
from ...storage.places import open_place
from ...storage.places.place import Staged
from ...tasks.contract.task import output_of
from ..attempt.batch import Batch, ClaimedItem
from ..attempt.job_context import JobContext
from ..outcomes import Done, Postponed, Raised, Refused, Rejected, Unstarted

# With any other outcome, the record is tried again and its old artifacts stay until then.
_FINAL = (Done, Rejected)
_MANY_FILES = 128
_PLAINLY_DONE = Ending(State.DONE)


def sync(job: JobContext, batch: Batch) -> None:
    """Make the staged files durable, and note what lies at their paths now."""
    with batch.timing(Stage.WRITE):
        staged = [each for _, done in batch.done() for each in done.staged]
        final = [item for item in batch.items if isinstance(item.outcome, _FINAL)]
        declared = [path for item in final for path in item.record.outputs or ()]
        batch.paths = list(dict.fromkeys(declared + [each.path for each in staged]))
        # Files may have come since the scan, which does not know undeclared paths either.
        if _is_for_a_helper(job, batch):
            batch.occupied = job.hooks.call_helper("holding", batch.paths, batch.claim.location)
        else:
            batch.occupied = batch.output.holding(batch.paths)
        if batch.occupied:
            _secure_old_files(job, batch)
        batch.paths += batch.shard_files.reservations
        batch.staging.prepare(batch.paths)


def _secure_old_files(job: JobContext, batch: Batch) -> None:
    root, inputs = batch.output.root, set(job.task.paths()) - {output_of(job.task)}
    inputs.update(file for item in batch.items for file in item.record.files)
    for file in inputs.intersection(root / path for path in batch.occupied):
        raise JobError(f"{file} is an input, so it is not written over. Choose another output.")
    known = job.ledger.read(artifacts.at, batch.claim.root_id, batch.occupied)
    settled = [artifact for artifact in known.values() if not artifact.in_flight]
    # --prune has erased the results of earlier content, so these must not bring any back.
    current = {(item.row.key, item.row.digest) for item in batch.items}
    batch.stored, edited = copy_to_store(
        job.ledger, root, settled, lambda old: not job.row.prune or (old.key, old.digest) in current
    )
    unknown = {path for path in batch.occupied - known.keys() if not (root / path).is_dir()}
    batch.irreplaceable = unknown | {artifact.path for artifact in edited}


def fence(job: JobContext, batch: Batch) -> None:
    Failpoint.BEFORE_FENCE.reach()
    batch.outdated = job.ledger.write(_Fence(job, batch).reserve)


def publish(job: JobContext, batch: Batch) -> None:
    Failpoint.BEFORE_RENAME.reach()
    with batch.timing(Stage.WRITE):
        renames = [each for _, done in batch.done() if not done.adopted for each in done.staged]
        for path in batch.irreplaceable.intersection(each.path for each in renames):
            batch.staging.retire(path)
        if _is_for_a_helper(job, batch):
            moves = [(each.path, each.location, each.is_folder) for each in renames]
            claim = batch.claim
            refused = job.hooks.call_helper("publish", moves, claim.location, claim.token)
        else:
            refused = batch.staging.publish(renames)
        batch.vacated = _retire(batch, refused)
        _publish_shards(job, batch)
        batch.staging.discard()


def _publish_shards(job: JobContext, batch: Batch) -> None:
    files, staging = batch.shard_files, batch.staging
    written = {each.write.path: each for each in files.written}
    for path in files.retired:
        place = staging.retire(
            path, is_whole_output=batch.output.root / path == output_of(job.task)
        )
        if place and (message := written[path].message):
            written[path].message = f"{message} The old file is kept as {place}"
    for path in files.removed:
        staging.remove(path)
    for path, why in (staging.publish(files.shards) if files.shards else {}).items():
        raise JobError(f'{batch.output.root} cannot hold "{path}": {why}. Choose another output.')
    for each in files.shards:
        with contextlib.suppress(FileNotFoundError):  # The next scan then finds it missing.
            written[each.path].signature = signature_of_files([batch.output.root / each.path])
    batch.vacated += files.vacated


def commit(job: JobContext, batch: Batch) -> None:
    Failpoint.BEFORE_COMMIT.reach()
    job.ledger.write(attempts.commit, batch.claim.token, _report(job, batch))
    # Not before, since a kill would leave the store without them and the output's not trusted.
    for copy in batch.moved:
        open_place(remap(copy.location)).delete([copy.name])


def _is_for_a_helper(job: JobContext, batch: Batch) -> bool:
    """A system call for each file would be a third of the child's work.

    A bucket's fence needs the versions that the child's own staging has noted.
    """
    is_folder = not is_url(batch.output.root)
    return is_folder and job.hooks.helpers > 0 and len(batch.paths) >= _MANY_FILES


class _Fence:
    """Decides, in the transaction that checks the token, which paths the batch may change."""

    def __init__(self, job: JobContext, batch: Batch) -> None:
        self._batch, self._job_id, self._recipe = batch, job.id, job.row.recipe

    def reserve(self, db: Connection) -> list[tuple[ClaimedItem, str]]:
        """Reserve the new artifacts. Gives the outdated ones, which are to be moved away."""
        batch = self._batch
        if batch.paths:
            artifacts.lock_root(db, batch.claim.root_id)
        known = artifacts.at(db, batch.claim.root_id, batch.paths)
        rows: dict[str, Reservation] = {}
        outdated = []
        for item in batch.items:
            if not ((staged := _staged(item)) or item.row.outputs):
                continue
            is_plain = not (known or batch.occupied) and len(staged) == 1
            if not (is_plain and staged[0].path not in rows) and isinstance(item.outcome, _FINAL):
                self._check(db, item, known, rows)
                staged = _staged(item)
            for each in staged:
                rows[each.path] = self._reservation(item, each.path, *each.checksum, each.mtime)
            for path in item.record.outputs or ():
                if path not in rows and self._is_outdated(item, known.get(path)):
                    outdated.append((item, path))
        outdated = [(item, path) for item, path in outdated if path not in rows]
        rows |= {path: self._reservation(item, path, 0, None) for item, path in outdated}
        rows |= batch.shard_files.reservations
        attempts.fence(db, batch.claim.token, rows)
        packs.add(db, batch.claim.token, batch.shard_files.packs)
        # A scan may have handed a file to another row since it was copied.
        trusted = {(each.path, each.checksum) for each in known.values()}
        stored_files.add(db, [old for old in batch.stored if (old.path, old.checksum) in trusted])
        artifacts.reserve(
            db, list(rows.values()), replaced=[path for path in rows if path in known]
        )
        return outdated

    def _reservation(
        self,
        item: ClaimedItem,
        path: str,
        size: int,
        checksum: str | None,
        mtime: int | None = None,
    ) -> Reservation:
        claim, row, done = self._batch.claim, item.row, item.outcome
        adopted, result = (done.adopted, done.result) if isinstance(done, Done) else (False, None)
        return Reservation(
            claim.root_id, path, self._job_id, row.key, row.digest, self._recipe, size, checksum,
            claim.token, adopted, result, mtime,
        )  # fmt: skip

    def _is_outdated(self, item: ClaimedItem, artifact: ArtifactRow | None) -> bool:
        if not isinstance(item.outcome, _FINAL):
            return False
        if artifact is None:
            return self._batch.may_overwrite and not item.is_done
        return artifact.key == item.row.key

    def _check(
        self,
        db: Connection,
        item: ClaimedItem,
        known: Mapping[str, ArtifactRow],
        taken: Mapping[str, Reservation],
    ) -> None:
        batch, key = self._batch, item.row.key
        new = [staged.path for staged in _staged(item)]
        for path in [*new, *(item.record.outputs or ())]:
            if path in known and known[path].in_flight and known[path].attempt != batch.claim.token:
                item.outcome = Postponed()
                return
        if len(set(new)) < len(new):
            item.outcome = Rejected("it gave two artifacts the same path")
        for staged in _staged(item):
            path, artifact = staged.path, known.get(staged.path)
            if path in taken:
                item.outcome = _clash(path, taken[path].key)
            elif artifact is None:
                if path in batch.occupied:
                    self._check_unknown(batch.output.root / path, staged.is_folder)
            elif artifact.recipe != self._recipe:
                # Look again: the other job may have published since `occupied` was listed.
                if not batch.may_overwrite and batch.output.holding([path]):
                    raise JobError(
                        f"{batch.output.root}/{path} was made with another task, model or "
                        "options. Pass --overwrite to replace such files, or choose another output."
                    )
            elif artifact.key != key and self._still_owns(db, artifact):
                if any(map(is_live_scan, scans.unsealed(db, self._job_id))):
                    item.outcome = Postponed()  # The scan may yet find the owner gone.
                    return
                item.outcome = _clash(path, artifact.key)

    def _check_unknown(self, path: Path, is_folder: bool) -> None:
        if path.is_dir():
            if is_folder and any(path.iterdir()):
                raise JobError(f"{path} is a folder that batchmill did not make. Choose another.")
        elif not self._batch.may_overwrite:
            raise JobError(
                f"{path} exists, and the ledger does not know it. Pass --overwrite to replace such "
                "files or --adopt to take them over, or choose another output."
            )

    def _still_owns(self, db: Connection, artifact: ArtifactRow) -> bool:
        owner = ledger_records.by_key(db, self._job_id, [artifact.key]).get(artifact.key)
        if not owner or owner.state not in COUNTED:
            return False
        return owner.digest == artifact.digest and artifact.path in output_paths(owner.outputs)


def _staged(item: ClaimedItem) -> tuple[Staged, ...]:
    return item.outcome.staged if isinstance(item.outcome, Done) else ()


def _clash(path: str, key: str) -> Rejected:
    return Rejected(
        f'its output "{path}" belongs to the record "{key}". Give each a path of its own'
    )


def _retire(batch: Batch, refused: dict[str, str]) -> list[str]:
    """Move outdated artifacts away, and with them the rest of a record whose rename was refused."""
    outdated = list(batch.outdated)
    for item, done in batch.done() if refused else ():
        if failed := [staged.path for staged in done.staged if staged.path in refused]:
            outdated += [(item, each.path) for each in done.staged if each.path not in refused]
            item.outcome = Rejected(f'it cannot be saved as "{failed[0]}": {refused[failed[0]]}')
    for item, path in outdated:
        if (place := batch.staging.retire(path)) and isinstance(item.outcome, Rejected):
            reason, newline, stack = item.outcome.reason.partition("\n")
            notice = f"Its outdated artifact was moved to {place}"
            item.outcome.reason = f"{reason.rstrip('.')}. {notice}{newline}{stack}"
    return [*refused, *(path for _, path in outdated)]


def _report(job: JobContext, batch: Batch) -> Report:
    seconds = {str(name): round(amount, 6) for name, amount in batch.seconds.items() if amount}
    report = Report(vacated=batch.vacated, seconds=seconds, changed_shards=batch.changed_shards)
    report.restored = [copy.name for copy in batch.moved]
    report.written, report.sql_written = batch.shard_files.written, batch.sql_written
    for run in filter(lambda run: run.size, batch.bulk):
        report.endings[run.run.id, _PLAINLY_DONE] = run.positions.tolist()
        report.computed += run.size
    for item in batch.items:
        report.endings.setdefault((item.row.id, _ending(item)), []).append(item.row.position)
        if type(done := item.outcome) is Done and not (done.adopted or done.is_reused):
            report.computed += 1
    return report


def _ending(item: ClaimedItem) -> Ending:
    match item.outcome:
        case Done() as done:
            outputs = _outputs(item, done) if done.staged else None
            is_as_noted = outputs == (None if item.row.shard_id else item.row.outputs)
            if (result := done.result) is None and is_as_noted:
                return _PLAINLY_DONE
            changes = {"outputs": outputs, "result": result, "differs": int(differs(result))}
            return Ending(State.DONE, None, tuple(changes.items()))
        case Rejected(reason, changes):
            return Ending(State.FAILED, reason, tuple((changes or {}).items()))
        case Raised(error) | Refused(_, error):
            return Ending(State.WAITING, error)
        case Postponed(changes, delay):
            return Ending(State.WAITING, None, tuple((changes or {}).items()), delay)
        case Unstarted(changes):
            return Ending(State.PENDING, None, tuple((changes or {}).items()))


def _outputs(item: ClaimedItem, done: Done) -> str:
    """The paths of a record's artifacts, with the declared ones first."""
    paths = [staged.path for staged in done.staged]
    if len(paths) > 1:
        places = {path: place for place, path in enumerate(item.record.outputs or ())}
        paths.sort(key=lambda path: places.get(path, len(places)))
    return "\n".join(paths)

"""A job as one worker child holds it: its task and model, and what its batches have taught."""

import contextlib
import logging
import math
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...common.errors import InputError, JobError, WorkerFault, describe
from ...db import Ledger, Scope, links, progress, versions
from ...db.chunks import ChunkReader
from ...db.claims import Claimant
from ...db.rows import JobRow, ShardRow
from ...db.versions import VersionKey
from ...outputs.known import output_at
from ...outputs.tables.adoptable import Adoptable
from ...results.lookup import StoredResults, results_in_tables
from ...scheduler.status.model_use import Stage
from ...scheduler.status.status import live_workers, own_queue
from ...scheduler.task_spec import TaskSpec, configured_task, pack_class
from ...storage.digests import digest_value
from ...storage.paths import to_path
from ...storage.places.place import StagingOwner
from ...tasks import Task
from ...tasks.contract.calls import CallingTask
from ...tasks.contract.introspection import is_built_in
from ...tasks.models.checkpoints import watching_weights
from ...tasks.models.devices import allotted_cores
from ..blame import GpuFault, is_unusable_gpu
from ..calls.call_slots import CallSlots, TunedSlots
from ..calls.common_failures import CommonFailures
from ..calls.meter import JobMeter
from ..calls.rate_limiter import RateLimiter
from ..calls.service_watch import ServiceWatch
from ..heartbeat import Heartbeat
from ..helpers.helper_count import HelperCount
from ..helpers.helpers import HelperJob, Helpers
from ..helpers.hook_runner import HookRunner
from ..helpers.hooks import Hooks
from ..outcomes import Postponed, Unstarted
from .batch import Batch
from .batch_sizer import BatchSizer
from .model_cache import ModelCache
from .reads import Reads

_log = logging.getLogger("batchmill")

# Batches behind the model mostly wait for the disk, but their contents also take cores to make.
_BEHIND_PER_CORE = 3
_MOST_BEHIND = 9
_TORCH_WEIGHTS = re.compile(r"model.*\.safetensors|pytorch_model")


@dataclass
class Child:
    """What a worker child keeps from turn to turn."""

    ledger: Ledger
    claimant: Claimant
    heartbeat: Heartbeat
    model_cache: ModelCache
    queues: Sequence[str]
    chosen_helpers: int | None = None
    helpers: Helpers = field(default_factory=Helpers)
    cores: int = field(default_factory=allotted_cores)
    """Its share of the machine's cores."""
    in_process: bool = False
    """It is the user's own process, which must not be made to exit."""
    debug: bool = False
    kinds: Mapping[int, type[Task]] = field(default_factory=dict)
    """The classes of the jobs that `run` has given it. Others are installed or configured."""

    def kind_of(self, job: JobRow) -> type[Task]:
        return self.kinds.get(job.id) or configured_task(job)


class JobContext:
    def __init__(self, child: Child, row: JobRow, kind: type[Task], scope: Scope) -> None:
        self.child, self.ledger = child, child.ledger
        self.id: int = row.id
        self.row, self.scope = row, scope
        key, copy = VersionKey(row.target, row.recipe), (row.worker_needs or {}).get("copy", {})
        self._spec = TaskSpec.of(row).without(self.ledger.read(versions.written_among, key, copy))
        self.task = self._spec.make_task(kind)
        self.reads = Reads(child.ledger, row, self.task)
        self.staging_owner = StagingOwner(child.claimant.process, row.target, row.recipe)
        calling = kind if issubclass(kind, CallingTask) else CallingTask
        concurrency = row.concurrency or calling.default_concurrency
        self.call_slots = CallSlots(concurrency) if concurrency else TunedSlots()
        self.has_model = _has_model(kind, row)
        self.makes_calls = isinstance(self.task, CallingTask)
        self.call_size = (row.batch_size or calling.call_size) if calling.call_size else 1
        """The most records in a call. Running out of memory lowers it."""
        self.service = ServiceWatch(child.ledger, row, self.call_slots)
        self.meter = JobMeter(child.ledger, row, child.claimant.process)
        self.common_failures = CommonFailures(row.done)
        self.rate_limiter = RateLimiter(child.ledger, row.id, row.rate or calling.default_rate)
        is_held = self.rate_limiter.is_limited or row.timeout or self.meter.has_budget
        is_alone = self.concurrency == 1 and not is_held
        self.calls_in_bulk = (
            is_alone and isinstance(self.task, CallingTask) and self.task.calls_in_bulk()
        )
        self.has_later_steps = bool(child.ledger.read(links.after, row.id))
        self.sizer = BatchSizer(
            row.batch_size or max(kind.batch_size, calling.call_size or 1),
            row.timeout,
            fixed=bool(row.batch_size),
            least=lambda: self.concurrency * (calling.call_size or 1),
            is_followed=self.has_later_steps,
            one_by_one=self.calls_in_bulk,
        )
        self.hooks = HookRunner(
            Hooks(self.task, debug=child.debug),
            child.helpers,
            lambda: HelperJob(pack_class(kind), self._spec, row.timeout),
            self._running_hooks,
        )
        has_stages = kind.decodes() or kind.encodes()
        self._helper_count = HelperCount(child.chosen_helpers if has_stages else 0)
        self._locks: dict[str, threading.Lock] = {}
        self.peers = 1
        """The children that share the job's records, this one among them."""
        self.load_seconds = 0.0
        """What loading the model has taken in this turn."""
        self.chunks = ChunkReader(child.ledger)
        self._results: dict[int, list[StoredResults]] = {}
        self.adopting: Adoptable | None = None
        self.has_adopted, self.unadoptable = False, 0
        self._has_model_files = False

    @property
    def concurrency(self) -> int:
        return self.call_slots.limit

    def begin_turn(self) -> None:
        self.reads.check_copy()
        queues = {self.row.queue, own_queue(self.id)}
        listeners = [row for row in self.ledger.read(live_workers) if queues & {*row.queues}]
        if not self.scope.is_whole:  # Other workers have other selections.
            listeners = [row for row in listeners if row.id == self.child.claimant.worker_id]
        self.peers = max(1, sum(row.concurrency for row in listeners))
        self.load_seconds = 0.0
        self.hooks.use_helpers(self._helper_count.value)

    @property
    def batches_ahead(self) -> int:
        """How many may be claimed beside the one at the model: enough to occupy every helper."""
        if not (self.sizer.is_quick or self.concurrency > 1):
            return 0
        return 1 + math.ceil(self.hooks.helpers / self.sizer.size)

    @property
    def batches_behind(self) -> int:
        """How many computed ones may be on their way to the disk while the model goes on."""
        by_cores = min(_BEHIND_PER_CORE * self.child.cores, _MOST_BEHIND)
        return min(max(by_cores, self.batches_ahead), self.sizer.room_for_results)

    def observe_computed(self, batch: Batch) -> None:
        """Size the next batches by this one."""
        data = [i.row.data for i in batch.items if type(i.outcome) not in (Unstarted, Postponed)]
        count, seconds = len(data) + sum(run.size for run in batch.bulk), batch.seconds
        if not (batch.needs_model and count) or batch.claim.is_probe:
            return
        chars = sum(map(len, data)) + sum(run.size * (run.run.chars or 0) for run in batch.bulk)
        with self.lock("sizer"):
            computed = count + batch.saved_early
            self.sizer.observe_model(computed, max(seconds[Stage.PROCESS], seconds[Stage.PREPARE]))
            self.sizer.observe_decoding(computed, seconds[Stage.DECODE], self.hooks.helpers)
            self.sizer.observe_memory(computed, chars * computed // count, batch.held_bytes)

    def observe_staged(self, batch: Batch) -> None:
        """Start more helpers if this batch's stages could not keep up with the model."""
        if not batch.needs_model:
            return
        count, seconds = batch.size, batch.seconds
        encoding = 0 if self.hooks.only_copies else seconds[Stage.ENCODE] + batch.write_cpu_seconds
        work = seconds[Stage.DECODE] + encoding
        # A helper that waits for the storage does nothing else, while the child has more threads.
        waiting = batch.write_wait_seconds if self.hooks.helpers else 0
        with self.lock("helpers"):
            self.sizer.observe_written(count, batch.written_bytes)
            self._helper_count.observe(
                count + batch.saved_early, work, seconds[Stage.PROCESS], waiting
            )
            self._helper_count.adapt(self.child.cores, self._records_left)
            sample = batch.live_items()[:1]
            if self.hooks.use_helpers(self._helper_count.value, [item.stored for item in sample]):
                self.reads.expect_again(sample)

    def _records_left(self) -> int:
        counts = self.ledger.read(progress.counts, self.id, self.scope)
        return (counts.total - counts.done - counts.failed) // self.peers

    def results_to_reuse(self, shard: ShardRow) -> list[StoredResults]:
        """Those of the shard's own output, and then those of the one that --reuse names."""
        if shard.table_id not in self._results:
            row, outputs = self.row, [[shard.table_id]]
            if other := row.reuse and self.ledger.read(output_at, to_path(row.reuse)):
                outputs.append([table.id for table in other.tables])
            self._results[shard.table_id] = [
                results_in_tables(
                    self.ledger, ids, row.options, self.with_model_files(), row.recipe
                )
                for ids in outputs
            ]
        return self._results[shard.table_id]

    def lock(self, name: str) -> threading.Lock:
        return self._locks.setdefault(name, threading.Lock())

    @contextlib.contextmanager
    def one_at_a_time(self, stage: Stage) -> Iterator[None]:
        """Run a hook in the child: one call of a stage at a time, within the job's timeout."""
        with self.lock(stage), self.child.heartbeat.within(self.row.timeout):
            yield

    def _running_hooks(self, stage: Stage) -> contextlib.AbstractContextManager[None]:
        self.with_model_files()
        return self.one_at_a_time(stage)

    def with_model_files(self) -> Task:
        """The task, for a call that may read the model's files without loading it."""
        if not self._has_model_files:
            self._spec.check_model_files()
            self._has_model_files = True
        return self.task

    def model(self) -> Any:
        key, model_cache = self._load_key(), self.child.model_cache
        if key not in model_cache:
            pins = self.row.pins.values()
            name = ", ".join(pin["name"][-80:] for pin in pins) or self.row.task
            started, self._has_model_files = time.perf_counter(), False
            self.child.heartbeat.update(loading=True)
            try:
                model_cache.load(key, name, sum(pin["size"] for pin in pins), self._load)
            finally:
                self.child.heartbeat.update(loading=False, models=model_cache.names)
            self.load_seconds = time.perf_counter() - started
            _log.info("Loaded %s in %.1f s", name, self.load_seconds)
        return model_cache.get(key)

    def drop_other_models(self) -> bool:
        """Make room after running out of memory. False if there were none."""
        with self.lock("models"):
            had_others = self.child.model_cache.keep_only(self._load_key())
        self.child.heartbeat.update(models=self.child.model_cache.names)
        return had_others

    def lend_resident_model(self, batch: Batch) -> bool:
        """False if the model has to be loaded first."""
        with contextlib.suppress(KeyError):
            batch.model = self.child.model_cache.get(self._load_key())
            return True
        return False

    def _load_key(self) -> str:
        files = [pin["files"] for pin in self.row.pins.values()]
        try:
            return digest_value([self.row.task, self.row.code, files, self.task.load_key()])
        except OSError as error:
            raise WorkerFault(f"The model did not load: {describe(error)}") from error

    def _load(self) -> Any:
        task = self.with_model_files()
        try:
            with watching_weights() if self._may_load_transformers() else contextlib.nullcontext():
                return task.load()
        except (WorkerFault, JobError):
            raise
        except InputError as error:  # The options are wrong, so no worker would do better.
            raise JobError(str(error)) from error
        except (Exception, SystemExit) as error:
            if is_unusable_gpu(error):
                raise GpuFault(error) from error
            _log.info("The model did not load", exc_info=True)
            raise WorkerFault(f"The model did not load: {describe(error)}") from error

    def _may_load_transformers(self) -> bool:
        """Whether a user's `load` is likely to use transformers, which takes seconds to import."""
        files = [file for pin in self.row.pins.values() for file in pin["files"]]
        is_likely = "config.json" in files and any(map(_TORCH_WEIGHTS.match, files))
        load = getattr(self.task, "source_functions", [None, type(self.task).load])[1:]
        is_own = any(not (hasattr(each, "__module__") and is_built_in(each)) for each in load)
        return is_own and (is_likely or "transformers" in sys.modules)

    def check_mounted(self, missing: Path) -> None:
        """A file that is missing with all around it shows a missing mount, not a bad record."""
        for path in self.task.paths():
            if missing.is_relative_to(path) and not (path.is_dir() and any(path.iterdir())):
                raise WorkerFault(
                    f"{path} cannot be reached here. Mount it, or set BATCHMILL_PATH_MAP."
                )


def _has_model(kind: type[Task], row: JobRow) -> bool:
    """If not, nobody asks how busy it was."""
    if issubclass(kind, CallingTask):
        return len(getattr(kind, "source_functions", ())) > 1
    return kind.load is not Task.load or kind.queue_for(row.options) == "gpu"

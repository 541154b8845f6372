"""A bad record costs only itself, and a fault of the worker costs none."""

import subprocess
from pathlib import Path

import pytest
from services import wait_until

from batchmill.db.attempts import MAX_TRIES


def with_poison(mill, text):
    return mill.shout({f"r{n}": text if n == 5 else "fine" for n in range(20)})


def test_a_record_that_raises_is_tried_a_few_times_and_can_be_retried(any_mill):
    mill = any_mill
    result = mill.json("run", *with_poison(mill, "raise it"), "--batch-size", 20, code=1)
    assert (result["done"], result["failed"]) == (19, 1)
    mill.assert_whole(but=["r5"])
    assert mill.events("batch")[-MAX_TRIES + 1 :] == ["1"] * (MAX_TRIES - 1)
    assert "in misbehave" in mill("failures", "--tracebacks").out
    assert mill.json("plan", *mill.shout())["reasons"] == {"failed before": 1}
    mill.sign("mended")
    assert mill.json("retry")["computed"] == 1
    mill.assert_whole()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("hang", "timed out after 1 s"),
        ("hog", "ran out of memory"),
        ("cuda", "device-side assert"),
        ("exit", "SystemExit: 3"),
        ("native-exit", "exited with code 1"),
    ],
)
def test_a_record_that_takes_its_child_down_fails_alone(mill, text, reason):
    options = ["--workers", 1, "--batch-size", 4] + ["--timeout", 1] * (text == "hang")
    mill("run", *with_poison(mill, text), *options, code=1, BATCHMILL_CHILD_MEMORY_GB="0.4")
    (failure,) = mill.job().failures()
    assert failure.key == "r5" and reason in failure.error
    mill.assert_whole(but=["r5"])


def test_a_segfault_in_a_celery_child_fails_its_record_alone(cluster):
    cluster.worker()
    cluster("enqueue", *with_poison(cluster, "segfault"), "--wait", code=1)
    (failure,) = cluster.job().failures()
    assert "Segmentation fault" in failure.error and "misbehave" in failure.traceback
    cluster.assert_whole(but=["r5"])


def test_an_exit_from_native_code_in_a_celery_child_fails_its_record_alone(sqlite_cluster):
    mill = sqlite_cluster
    mill.worker()
    mill("enqueue", *with_poison(mill, "native-exit"), "--batch-size", 4, "--wait", code=1)
    (failure,) = mill.job().failures()
    assert "exited with code 1" in failure.error
    mill.assert_whole(but=["r5"])


def test_running_out_of_memory_shrinks_the_batch_and_keeps_it_small(mill):
    mill("run", *mill.shout({f"r{n}": "fits 10" for n in range(400)}), "--workers", 1)
    mill.assert_whole()
    sizes = list(map(int, mill.events("batch")))
    assert max(sizes) > 10 and max(sizes[-20:]) <= 10


def test_a_job_in_which_everything_fails_halts_early(mill):
    ran = mill("run", *mill.shout({f"r{n}": f"raise {n}" for n in range(20_000)}), code=1)
    assert "halted" in ran.out and "cannot shout" in ran.out
    assert len(mill.events("batch")) < 5000
    mill.sign("mended")
    mill("run", *mill.shout(50))
    mill.assert_whole()


def test_failures_are_grouped_by_cause(mill):
    mill("run", *mill.shout({"a": "raise 1", "b": "raise 22", "c": None, "d": "fine"}), code=1)
    causes = mill.json("failures")["causes"]
    assert [sorted(record["key"] for record in cause["records"]) for cause in causes] == [
        ["a", "b"],
        ["c"],
    ]


def test_a_model_that_will_not_load_stops_a_run_and_charges_no_record(mill):
    mill.sign("broken-model")
    assert "the weights are broken" in mill.refuses("run", *mill.shout(9), code=1)
    status = mill.json("status", 1)
    assert (status["failed"], status["state"]) == (0, "stopped")
    assert "the weights are broken" in status["faults"][0]


def test_faults_of_workers_show_in_status_and_another_worker_does_the_job(sqlite_cluster):
    mill = sqlite_cluster
    edited = mill.folder / "edited.py"
    source, _, _ = mill.settings["BATCHMILL_TASKS"].partition(":")
    edited.write_text(
        Path(source).read_text().replace('queue = "cpu"', 'queue = "cpu"\n    version = 2')
    )
    mill.worker(BATCHMILL_TASKS=f"{edited}:Shout")
    mill.worker(BATCHMILL_PATH_MAP=f"{mill.output}=/not/mounted")
    mill.worker(BATCHMILL_TASKS="")
    stranger = mill.worker(BATCHMILL_LEDGER=str(mill.folder / "another.sqlite"))
    mill("enqueue", *mill.shout(30))
    wait_until(
        lambda: len(mill.job().status().faults) == 3 and "a ledger other than" in stranger.text
    )
    text = mill("status").out
    for words in ["version 2", "cannot be reached", "is installed", "No worker can do it"]:
        assert words in text
    mill.worker()
    assert mill.json("wait")["failed"] == 0
    mill.assert_whole()


def test_a_full_disk_charges_no_record_and_the_job_goes_on_when_there_is_room(cluster):
    mill = cluster
    mill.output.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200k", "tmpfs", mill.output]).returncode:
        pytest.skip("this user may not mount a small disk")
    try:
        worker = mill.worker()
        mill("enqueue", *mill.shout(300))
        wait_until(lambda: "No space left" in "".join(mill.job().status().faults))
        subprocess.run(["mount", "-o", "remount,size=10m", mill.output], check=True)
        assert mill.json("wait")["failed"] == 0
        mill.assert_whole()
        worker.kill()
    finally:
        subprocess.run(["umount", "-l", mill.output], check=True)

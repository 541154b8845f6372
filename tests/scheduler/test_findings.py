"""The diff of one record, which needs no ledger and no disk."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from batchmill.db.schema import Mode, State
from batchmill.scheduler.diff.findings import (
    NEEDING_CONSENT,
    Evidence,
    History,
    Occupancy,
    Reason,
    Sibling,
    examine,
    needs_consent,
    reason_to_run,
    state_for,
)
from batchmill.scheduler.scan.entries import Entry
from batchmill.scheduler.settings import Settings

RECIPE, DIGEST, PATHS = "basis-code", "now", ["a.txt", "b.txt"]
RECIPES = st.sampled_from([RECIPE, RECIPE, RECIPE, "basis-edited", "other-code"])
DIGESTS = st.sampled_from([DIGEST, DIGEST, "before"])
RECORDS = st.builds(
    SimpleNamespace,
    state=st.sampled_from(State),
    digest=DIGESTS,
    outputs=st.just("\n".join(PATHS)),
    mode=st.just(Mode.COMPUTE),
    result=st.none(),
)
ARTIFACTS = st.builds(
    SimpleNamespace,
    recipe=RECIPES,
    digest=DIGESTS,
    checksum=st.sampled_from(["sum", "sum", "sum", None]),
    in_flight=st.sampled_from([False, False, False, True]),
    result=st.none(),
)
SOUND = SimpleNamespace(recipe=RECIPE, digest=DIGEST, checksum="sum", in_flight=False, result=None)
SOME_PATHS = st.sets(st.sampled_from(PATHS))
FOLDERS = st.builds(
    Occupancy,
    st.just(set(PATHS)) | SOME_PATHS,
    st.fixed_dictionaries(dict.fromkeys(PATHS, st.just(SOUND) | ARTIFACTS))
    | st.dictionaries(st.sampled_from(PATHS), ARTIFACTS),
    st.just(set()) | SOME_PATHS,
)


@settings(max_examples=1000)
@given(
    row=st.none() | RECORDS,
    sibling=st.none() | st.builds(Sibling, RECORDS, RECIPES),
    folder=FOLDERS,
)
def test_files_alone_decide_what_is_current_and_what_needs_consent(row, sibling, folder):
    entry = Entry("key", 0, None, "null", DIGEST, "\n".join(PATHS), 0)
    finding = examine(entry, row, sibling, folder, RECIPE)
    there = [folder.known.get(path) for path in folder.present]
    is_current = there == [SOUND] * len(PATHS) and not folder.edited
    assert (finding.reason is None) == is_current
    assert needs_consent(finding) == any(not file or file.recipe != RECIPE for file in there)
    state, mode = state_for(finding, Settings())
    assert (state, mode) == (State.DONE if is_current else State.PENDING, Mode.COMPUTE)


@given(
    history=st.none() | st.builds(History, st.sampled_from(State), DIGESTS),
    has_result=st.booleans(),
    obstacle=st.none() | st.sampled_from(NEEDING_CONSENT),
)
def test_history_makes_no_record_current_and_hides_no_need_for_consent(
    history, has_result, obstacle
):
    reason = reason_to_run(DIGEST, Evidence(history, has_result, obstacle))
    assert (reason is None) == has_result
    assert (reason in NEEDING_CONSENT) == bool(obstacle and not has_result)
    if reason == Reason.INPUT_CHANGED:
        assert history.digest != DIGEST

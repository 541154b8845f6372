"""Tokens under which packs are rewritten."""

import pytest

from batchmill.db import attempts, scans
from batchmill.db.links import LeaseLost
from batchmill.db.tokens import upkeep_token


def test_a_scan_that_has_lost_its_lease_still_gives_its_upkeep_token_back(mill):
    """Or its unlisted packs would be spared for as long as its worker lives."""
    root_id, losses = mill.ledger.write(scans.open_root, str(mill.output)), []

    def require_lease(db):
        if losses:
            raise LeaseLost

    guarded = mill.ledger.guarded(require_lease)
    with pytest.raises(LeaseLost), upkeep_token(guarded, root_id) as token:
        assert [each.token for each in mill.ledger.read(attempts.unclosed)] == [token]
        losses.append(1)
        guarded.write(lambda db: None)
    assert not mill.ledger.read(attempts.unclosed)

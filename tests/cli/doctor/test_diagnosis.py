"""What the doctor says of a job that stays in the queue."""

from queue import SimpleQueue

import pytest

from daskrig import Spec
from daskrig._cli.doctor import trial
from daskrig._cli.doctor.diagnosis import Evidence, diagnose


@pytest.mark.parametrize(
    ("reason", "wait", "advice"),
    [
        ("PartitionDown", "5 s", set()),
        ("Queue not started.", "5 s", set()),
        ("PartitionNodeLimit", "5 s", {"Ask for less"}),
        ("Can Never Run: Insufficient amount of resource: ncpus", "5 s", set()),
        ("Priority", "5 min", {"Ask for less", "queue_timeout"}),
    ],
)
def test_the_wait_and_the_fix_suit_the_reason(monkeypatch, reason, wait, advice):
    spec, seen, said = Spec(backend="slurm"), Evidence(), []
    seen.id, seen.state, seen.reason = "7", "pending", reason
    monkeypatch.setattr(trial, "time", type("Clock", (), {"monotonic": iter([0, 4, 301]).__next__}))
    trial._watch(spec, seen, SimpleQueue(), said.append)
    assert said == [f"Job 7 is pending ({reason}). Waiting up to {wait}."]
    (failed,) = (check for check in diagnose(spec, seen) if check.status == "failed")
    assert {words for words in ("Ask for less", "queue_timeout") if words in failed.fix} == advice

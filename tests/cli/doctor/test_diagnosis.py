"""What the doctor says of a job that is rejected, or stays in the queue."""

from queue import SimpleQueue

import pytest
from transcripts import captured

from daskrig import Spec
from daskrig._backends.batch.dialects.slurm import Slurm
from daskrig._backends.batch.refusals import rejection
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


@pytest.mark.parametrize(
    ("transcript", "words", "settings"),
    [
        ("slurm-submit", "Invalid partition", "`queue`"),
        ("slurm-submit", "Invalid account", "`account`"),
        ("slurm-submit", "Invalid qos", "`qos`"),
        ("slurm-submit", "Requested time limit", "`walltime`"),
        ("slurm-submit", "QOSMaxWall", "`walltime`"),
        ("slurm-submit", "Memory specification", "`memory` and `memory_request`"),
        ("slurm-submit", "More processors", "`cores` and `workers_per_job`"),
        ("slurm-submit", "generic resource", "`gpus` and `queue`"),
        ("slurm-submit", "Invalid feature", "`directives` and `submit_args`"),
        ("openpbs", "Unknown queue", "`queue`"),
        ("openpbs", "Unknown resource: ngpus", "`gpus` and `queue`"),
        ("sge", "requested project", "`account`"),
        ("sge", "unknown queue", "`queue`"),
    ],
)
def test_the_fix_for_a_rejected_job_suits_the_cause(transcript, words, settings):
    refusal = next(errors for *_, errors, _ in captured(transcript) if words in errors)
    seen = Evidence(error=str(rejection(Slurm, refusal)))
    (failed,) = (c for c in diagnose(Spec(backend="slurm"), seen) if c.status == "failed")
    assert words in failed.detail
    assert failed.fix.startswith(f"Check {settings} against")

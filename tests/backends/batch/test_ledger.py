from daskrig._backends.batch.dialect import Settings
from daskrig._backends.batch.ledger import Ledger


def test_the_ledger_stays_until_no_pool_has_jobs_and_keeps_each_pools_settings(tmp_path):
    own, gpu = Ledger(tmp_path), Ledger(tmp_path, "gpu")
    for ledger, server in ((own, "a"), (gpu, "b")):
        ledger.begin(Settings("slurm", cancel_args=("-M", server)))
        ledger.settle(f"daskrig-{server}", ["1"])
    own.clear()
    [(pool, left)] = own.read().items()
    assert (pool, left.submitted) == ("gpu", {"daskrig-b": ["1"]})
    assert list(left.settings.cancel_args) == ["-M", "b"]
    gpu.clear()
    own.clear()
    assert not own.path.exists()

"""The setting `pools`."""

import pickle

import pytest

from daskrig import ConfigError, Env, Spec
from daskrig._spec import explain, notices, pool_specs

GIB = 2**30
SITE = """
    profiles:
      hpc:
        backend: slurm
        workers: 40
        account: geo
        pools:
          gpu:
            queue: gpu
            memory: 32GiB
          big: {memory: 200GiB}
"""


def test_a_pool_has_the_clusters_settings_but_for_its_own():
    own = {"workers": "0-4", "threads": 4, "memory": "32GiB", "account": None}
    shared = {"walltime": "2h", "memory": "4GiB", "max_memory": "8GiB", "account": "geo"}
    spec = Spec.load("slurm", workers=40, pools={"gpu": own}, **shared)
    assert pool_specs(spec)["gpu"] == Spec.load("slurm", walltime="2h", **own)
    assert spec.pools["gpu"]["memory"] == 32 * GIB
    assert Spec.load(spec, threads=1) == pickle.loads(pickle.dumps(spec)) == spec


@pytest.mark.parametrize(
    ("shared", "own", "workers"),
    [
        ({"backend": "slurm", "workers": 40}, {}, (0, 40)),
        ({"backend": "slurm", "workers": 0}, {}, (0, 1)),
        ({"backend": "ssh", "hosts": "a"}, {"hosts": "b c c"}, (0, 3)),
        ({"backend": "local"}, {"memory": "8GiB"}, (0, 2)),
    ],
)
def test_a_pool_books_nothing_until_it_has_work_unless_it_says_so(shared, own, workers):
    assert pool_specs(Spec(**shared, pools={"p": own}))["p"].workers == workers


def test_a_pool_that_is_too_large_for_a_laptop_is_cut_with_a_notice():
    spec = Spec(pools={"gpu": {"workers": "0-4", "gpus": 1, "memory": "32GiB", "queue": "gpu"}})
    assert pool_specs(spec)["gpu"].workers == (0, 1)
    assert notices(spec)[0].startswith("Pool gpu: Using 1 worker, not 4")


def test_a_script_adds_to_the_pools_of_a_profile_and_each_setting_keeps_its_origin(write):
    write(SITE)
    spec = Spec.load("hpc", pools={"gpu": {"setup": [Env(A="1")], "memory": "16GiB"}})
    gpu = pool_specs(spec)["gpu"]
    assert (gpu.queue, gpu.memory, gpu.account, len(gpu.setup)) == ("gpu", 16 * GIB, "geo", 1)
    origins = {row.name: row.origin for row in explain(spec)}
    assert origins["pools.gpu.queue"].endswith("daskrig.yaml, line 8 (profile hpc, pool gpu)")
    assert origins["pools.gpu.memory"] == "pool gpu"
    assert list(spec.pools) == ["gpu", "big"]
    assert Spec.load("hpc", pools=None).pools == Spec.load("hpc", pools={}).pools == {}


def test_a_variable_can_hold_pools(monkeypatch):
    monkeypatch.setenv("DASKRIG_POOLS", "{gpu: {workers: 1-2}}")
    assert Spec.load().pools == {"gpu": {"workers": (1, 2)}}


@pytest.mark.parametrize(
    ("pools", "message"),
    [
        (["gpu"], "pools: expected each pool's name and settings"),
        ({"gpus": 1}, "'gpus' stands for a pool, so it needs settings"),
        ({"a; rm": {}}, "can't name a pool"),
        ({"": {}}, "can't name a pool"),
        ({1: {}}, "can't name a pool"),
        (
            {"gpu": {"partition": "x"}},
            "pool gpu: unknown setting 'partition'. Did you mean 'queue'",
        ),
        ({"gpu": {"memory": "lots"}}, "pool gpu: memory: "),
        ({"gpu": {"workers": "50%"}}, "pool gpu: workers: '50%' is a share"),
        ({"gpu": {"backend": "pbs"}}, "pool gpu: backend: all pools share this setting"),
        ({"gpu": {"pools": {}}}, "pool gpu: pools: all pools share this setting"),
    ],
)
def test_a_mistake_names_its_pool(pools, message):
    with pytest.raises(ConfigError, match=message):
        Spec(backend="slurm", pools=pools)


def test_mistakes_in_a_file_have_their_lines(write):
    write(SITE.replace("32GiB", "lots").replace("big", "GPU"))
    with pytest.raises(ConfigError) as raised:
        Spec.load("hpc")
    assert "line 9 (profile hpc, pool gpu): memory" in str(raised.value)
    assert "line 10: 'GPU' is also given on line 7" in str(raised.value)


def test_a_file_that_anyone_can_write_runs_no_code_through_a_pool(write):
    write(SITE.replace("queue: gpu", "prologue: echo")).chmod(0o666)
    with pytest.raises(ConfigError, match=r"pool gpu\): prologue: this would run code"):
        Spec.load("hpc")


def test_a_pools_secrets_are_not_shown():
    own = {"prologue": "export TOKEN=hunter2", "setup": [Env(A="hunter2")]}
    spec = Spec(backend="slurm", pools={"gpu": own | {"dask": {"other.name": "hunter2"}}})
    assert "hunter2" not in f"{explain(spec)} {spec}"


def test_a_local_pool_says_when_it_has_no_gpu(monkeypatch):
    spec = Spec.load("local", workers=1, pools={"gpu": {"workers": "0-4", "gpus": 1}})
    assert [text for text in notices(spec) if "GPU" in text] == [
        "Pool gpu: No NVIDIA or AMD GPU is visible on this machine, so `gpus` is ignored."
    ]

import contextlib
from datetime import timedelta

import dask.config
import pytest
from damaged_yaml import damaged
from distributed.deploy.utils import nprocesses_nthreads
from hypothesis import example, given, settings
from hypothesis import strategies as st

from daskrig import ConfigError, Spec
from daskrig._spec import explain, notices
from daskrig._spec.jobqueue import translate


@pytest.fixture
def site(write, tmp_path, monkeypatch):
    """Write a file into Dask's configuration folder, and have Dask load it as on import."""
    paths = list(dask.config.paths)
    dask.config.paths[:] = [str(tmp_path / "dask")]
    monkeypatch.delenv("DASK_CONFIG", raising=False)

    def site(text, name="jobqueue.yaml"):
        path = write(text, f"dask/{name}")
        dask.config.set(jobqueue=dask.config.collect().get("jobqueue", {}))
        return path

    with dask.config.set(jobqueue={}):
        yield site
    dask.config.paths[:] = paths


def load(backend, **job):
    return Spec.load(backend, **translate(backend, job)[0])


def test_a_jobs_cores_and_memory_are_shared_by_its_workers(site):
    path = site("""
        jobqueue:
          slurm:
            cores: 24
            memory: 90 GB
            processes: 6
            project: 0123
            queue: short
            queue: long
            account: ''
            walltime: 12:00:00
            interface: ib0
            local_directory: /scratch/$USER/$SLURM_JOB_ID
            env-extra: [module load geo]
            job_script_prologue: []
            job-extra: {-C fat}
            extra: ["--worker-port 9000:9100", --lifetime, 55m, --no-dashboard]
            scheduler-options: {interface: eth0}
    """)
    spec = Spec.load(jobqueue="slurm")
    assert (spec.backend, spec.workers, spec.workers_per_job) == ("slurm", 6, 6)
    assert (spec.cores, spec.threads, spec.memory) == (4, 4, 15 * 10**9)
    assert (spec.account, spec.queue, spec.walltime) == ("0123", "long", timedelta(hours=12))
    assert (spec.interface, spec.worker_interface, spec.ports) == ("eth0", "ib0", (9000, 9100))
    assert (spec.prologue, spec.directives) == (("module load geo",), ("-C fat",))
    assert (spec.scratch, spec.lifetime) == ("/scratch/$USER/$SLURM_JOB_ID", timedelta(minutes=55))
    assert ("walltime", "12 h", f"{path}, line 10 (jobqueue.slurm)", True, 43200) in explain(spec)
    assert notices(spec) == []


def test_the_section_lies_beneath_the_profile_and_follows_dasks_own_order(site, write, monkeypatch):
    site("jobqueue: {pbs: {queue: a, account: a, interface: a, python: a, memory: bad}}", "a.yaml")
    site("jobqueue: {pbs: {queue: b, account: b, interface: b}}", "b.yml")
    write("profiles: {p: {jobqueue: pbs, memory: 1GB}}")
    monkeypatch.setenv("DASK_JOBQUEUE__PBS__ACCOUNT", "1_0")
    monkeypatch.setenv("DASK_JOBQUEUE__PBS__INTERFACE", "variable")
    with dask.config.set({"jobqueue.pbs.interface": "set"}):
        spec = Spec.load("p")
    assert (spec.python, spec.queue, spec.account, spec.interface) == (("a",), "b", "1_0", "set")
    assert (spec.memory, spec.walltime) == (10**9, timedelta(minutes=30))


def test_a_time_that_yaml_turned_into_a_number_never_books_thirty_days(site, refusal):
    with dask.config.set({"jobqueue.slurm.walltime": 43200}):
        assert "in quotes" in refusal(jobqueue="slurm")


def test_keys_that_cannot_be_honoured_are_named_in_one_notice(site):
    site("""
        jobqueue:
          my-site: {name: dask-worker, image: x.sif, log-directory: logs, extra: [--preload x], a: }
    """)
    (notice,) = notices(Spec.load("htcondor", jobqueue="my-site", walltime="1h"))
    assert notice.endswith("no effect: extra --preload, image, log-directory.")


def test_a_section_that_is_missing_or_unclear_is_explained(site, refusal):
    path = site("jobqueue:\n  tiger: {cores: many, memory: lots}")
    assert "Did you mean 'tiger'?" in refusal("slurm", jobqueue="tigre")
    assert "runs locally" in notices(Spec.load(jobqueue="slurm"))[0]
    assert "Set backend" in refusal(jobqueue="tiger")
    message = refusal("slurm", jobqueue="tiger")
    assert f"{path}, line 2 (jobqueue.tiger): cores: 'many'" in message
    assert "memory: 'lots'" in message


@pytest.mark.parametrize(
    ("backend", "walltime", "seconds"),
    [
        ("lsf", "00:30", 1800),
        ("lsf", 90, 5400),
        ("lsf", "01:00:00", 3600),
        ("slurm", "3:59", 239),
        ("slurm", "90", 5400),
        ("slurm", "0-2:00:00", 7200),
        ("pbs", "90", 90),
        ("pbs", "3:59", 239),
        ("sge", "3600", 3600),
        ("sge", "1::1", 3601),
    ],
)
def test_a_walltime_means_what_its_scheduler_takes_it_to(backend, walltime, seconds):
    assert load(backend, walltime=walltime).walltime == timedelta(seconds=seconds)


@pytest.mark.parametrize(
    ("backend", "job", "size"),
    [
        ("slurm", {"memory": "40G"}, 40 * 10**9),
        ("slurm", {"memory": "3 GiB"}, 3 * 2**30),
        ("slurm", {"memory": 4000}, 4000 * 2**20),
        ("slurm", {"memory": 4e9}, 4 * 10**9),
        ("slurm", {"memory": "1GB", "job_mem": "8G", "processes": 2}, 4 * 2**30),
        ("lsf", {"memory": "1GB", "mem": 15 * 10**9}, 15 * 10**9),
        ("lsf", {"memory": 4, "lsf-units": "GB"}, 4 * 2**30),
    ],
)
def test_memory_is_what_the_job_would_have_booked(backend, job, size):
    assert load(backend, **job).memory == size


@settings(max_examples=40)
@given(st.integers(1, 256))
def test_cores_are_split_into_processes_as_dask_splits_them(cores):
    spec = load("slurm", cores=cores)
    assert (spec.workers_per_job, spec.threads) == nprocesses_nthreads(cores)


def test_booked_cores_may_differ_from_threads():
    spec = load("lsf", cores=8, ncpus=4, processes=2)
    assert (spec.threads, spec.cores) == (4, 2)
    assert "book 8, not 10" in translate("slurm", {"cores": 10, "processes": 4})[1][0]


@pytest.mark.parametrize(
    ("backend", "job", "directives"),
    [
        ("slurm", {"job_extra": ["--qos", "high", "--exclusive"]}, ("--qos high", "--exclusive")),
        ("slurm", {"job_extra_directives": "--qos high", "job_extra": ["-x"]}, ("--qos high",)),
        ("slurm", {"job-extra": {"--qos": "high", "-C": "fat"}}, ("--qos=high", "-C fat")),
        ("slurm", {"job-extra": {}, "job_extra_directives": None}, ()),
        ("pbs", {"resource_spec": "select=1:ncpus=4"}, ("-l select=1:ncpus=4",)),
        (
            "htcondor",
            {"disk": "1MiB", "job_extra": {"+A": '"b"'}},
            ("request_disk = 1024", '+A = "b"'),
        ),
    ],
)
def test_directives_are_read_in_every_shape(backend, job, directives):
    assert load(backend, **job).directives == directives


def test_a_skipped_memory_directive_is_not_asked_for():
    assert load("slurm", header_skip=["--mem"]).memory_request == "none"
    assert translate("slurm", {"header_skip": ["-n 1"]}) == ({}, ["header-skip '-n 1'"])


def test_an_option_and_its_value_may_be_one_item_or_two():
    for words in (["-name a"], ["-name", "a"], "-name a"):
        assert load("htcondor", submit_command_extra=words).submit_args == ("-name", "a")


KEYS = """cores processes memory job-mem mem ncpus gpus walltime python extra job-extra header-skip
    disk resource-spec scheduler-options env-extra lsf-units death-timeout shebang queue"""
scalars = st.text("0123456789:-.GB '=\n", max_size=6) | st.integers() | st.floats() | st.booleans()
values = scalars | st.lists(scalars, max_size=3) | st.dictionaries(scalars, scalars, max_size=2)


@pytest.mark.slow
@settings(max_examples=50)
@given(st.sampled_from(["slurm", "pbs", "lsf", "sge", "htcondor"]), values)
def test_any_value_is_translated_or_a_config_error(backend, value):
    for key in KEYS.split():
        with contextlib.suppress(ConfigError):
            assert load(backend, **{key: value}).backend == backend


SECTION = """\
jobqueue:
  slurm:
    cores: 24
    memory: 90 GB
    walltime: 12:00:00
    job-extra: ["--qos high", {-C: fat}]
    extra: [--worker-port, "9000:9100", --resources, GPU=1]
    scheduler-options: {interface: eth0, dashboard_address: 8787}
"""


@pytest.mark.slow
@settings(max_examples=40)
@given(damaged(SECTION))
@example("&" + SECTION)
def test_any_damage_to_a_file_is_read_or_a_config_error(site, write, text):
    write(text.encode(), "dask/jobqueue.yaml")
    with contextlib.suppress(ConfigError):
        assert explain(Spec.load("slurm", jobqueue="slurm"))


def test_an_htcondor_section_is_told_that_it_gains_a_time_limit():
    with dask.config.set({"jobqueue.htcondor": {"cores": 1}}):
        [notice] = notices(Spec.load("htcondor", jobqueue="htcondor"))
        assert "`walltime`" in notice
        assert notices(Spec.load("htcondor", jobqueue="htcondor", walltime="9h")) == []

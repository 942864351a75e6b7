"""What the job script asks for, and what it does when it runs."""

import json
import os
import re
import shlex
import string
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from daskrig import ConfigError, Spec
from daskrig._backends.batch.dialects import OWN, dialect_for
from daskrig._backends.batch.script import job_of, render, settings_of
from daskrig._cli import main

PRINT_ARGUMENTS = ["bash", "-c", r'printf "%s\0" "$DASKRIG_JOB_SCRATCH" "$PWD" "$@"', "bash"]


def prepare(backend, version="", count=1, **given):
    spec = Spec.load(backend, **given)
    dialect = dialect_for(settings_of(spec)).for_version(version)
    return dialect, replace(job_of(spec, spec.memory), count=count), spec


def header(backend, version="", count=1, **given):
    dialect, job, spec = prepare(backend, version, count, **given)
    lines = render(dialect, job, spec, Path("/run"), Path("/")).split("\n")
    return [line.partition(" ")[2] for line in lines if line.startswith(dialect.prefix)]


def run(folder, run_name="run", backend="slurm", **given):
    """Run a job's script; return its exit code and its log."""
    run_dir = folder / run_name
    for part in ("jobs", "private"):
        (run_dir / part).mkdir(parents=True, exist_ok=True)
    (run_dir / "private" / "launch.json").touch()
    (log := run_dir / "jobs" / "job-1.log").unlink(missing_ok=True)
    script = render(*prepare(backend, **{"python": PRINT_ARGUMENTS, **given}), run_dir, run_dir)
    (folder / "job.sh").write_bytes(os.fsencode(script))
    variables = {"PATH": os.environ["PATH"], "ON_NODE": "x $y *"}
    done = subprocess.run(["bash", "job.sh"], cwd=folder, env=variables, timeout=60)
    return done.returncode, os.fsdecode(log.read_bytes()), script


BIG = {"workers_per_job": 2, "cores": 3, "gpus": 1, "memory": "12GB", "walltime": "1-02:00:30"}
NAMED = {"queue": "q", "account": "a", "qos": "s"}


@pytest.mark.parametrize(
    ("backend", "version", "expected"),
    [
        (
            "slurm",
            "",
            "--partition=q|--account=a|--qos=s|--time=26:00:30|--nodes=1|--cpus-per-task=6|"
            "--mem=22889M|--gres=gpu:2|--array=1-5",
        ),
        (
            "pbs",
            "pbs_version = 23.06",
            "-q q|-A a|-l qos=s|-l walltime=26:00:30|-l select=1:ncpus=6:mem=22889mb:ngpus=2|"
            "-J 1-5|-r y",
        ),
        ("pbs", "Version: 6.1", "-l nodes=1:ppn=6:gpus=2|-l mem=22889mb|-t 1-5"),
        (
            "lsf",
            "",
            '-q q|-P a|-sla s|-W 26:01|-n 6|-R "span[hosts=1]"|-R "rusage[mem=22889MB/host]"|'
            '-M 22889MB|-gpu "num=2/host"|-J "daskrig[1-5]"',
        ),
        ("sge", "", "-q q|-P a|-l h_rt=26:00:30|-pe smp 6|-l mem_free=3815M|-l gpu=2|-t 1-5"),
        (
            "htcondor",
            "",
            "request_cpus = 6|request_memory = 22889M|request_gpus = 2|accounting_group = a|"
            "MY.MaxRuntime = 93630",
        ),
    ],
)
def test_each_scheduler_is_asked_in_its_own_units_rounded_up(backend, version, expected):
    assert set(expected.split("|")) <= set(header(backend, version, count=5, **BIG, **NAMED))


@pytest.mark.parametrize("backend", OWN)
def test_memory_can_be_left_out_of_the_request(backend):
    assert re.search("mem", " ".join(header(backend)))
    assert not re.search(r"mem(?!ber)|-M ", " ".join(header(backend, memory_request="none")))


def test_memory_can_be_asked_for_by_the_core():
    assert "--mem-per-cpu=3815M" in header("slurm", memory_request="cpu", **BIG)
    assert "-l pmem=3815mb" in header("pbs", "Version: 6.1", memory_request="cpu", **BIG)
    assert '-R "rusage[mem=3815MB/task]"' in header("lsf", memory_request="cpu", **BIG)


@pytest.mark.parametrize(
    ("backend", "directive", "ours"),
    [
        ("slurm", "--mem-per-cpu=4G", "--mem="),
        ("slurm", "#SBATCH --gres=gpu:a100:2", "--gres=gpu:2"),
        ("pbs", "-l select=1:ncpus=36:mem=109GB", "ncpus=6"),
        ("pbs", "-l place=excl,nodes=1:ppn=36", "select="),
        ("pbs", "-l mem=1gb", "select="),
        ("lsf", '-R "span[ptile=6]"', "hosts=1"),
        ("sge", "-pe threads 6", "smp"),
    ],
)
def test_the_users_directive_takes_the_place_of_one_that_it_would_clash_with(
    backend, directive, ours
):
    lines = header(backend, directives=[directive], **BIG)
    assert lines[-1] == directive.removeprefix("#SBATCH ")
    assert ours not in " ".join(lines)


@pytest.mark.parametrize(("consumable", "asked"), [("YES", 1), ("JOB", 2)])
def test_grid_engines_gpus_are_asked_for_as_the_site_counts_them(consumable, asked):
    resources = f"gpu   gpu   INT   <=   YES   {consumable}   0   0"
    assert f"-l gpu={asked}" in header("sge", resources, gpus=1, workers_per_job=2)


def test_scratch_and_gpus_are_marked_to_enter_a_container_with_a_clean_environment(tmp_path):
    python = ["bash", "-c", "printenv APPTAINERENV_{DASKRIG_JOB_SCRATCH,CUDA_VISIBLE_DEVICES}"]
    prologue = ["export CUDA_VISIBLE_DEVICES=2,3"]
    _, log, _ = run(tmp_path, python=python, scratch="/$ON_NODE", prologue=prologue)
    assert log == "/x $y *\n2,3\n"


PIECES = ["$(touch bad)", "`touch bad`", "; touch bad", "\n#SBATCH -x", "\n#$ -x", "\n#BSUB -x"]
TEXT = st.lists(
    st.sampled_from([*PIECES, *"'\"\\ $#%*~!&|<>{}-=,é\n\t\u00a0\udcff"])
    | st.text(string.printable, max_size=3),
    min_size=1,
    max_size=5,
).map("".join)
LINE = TEXT.map(lambda text: re.sub("[\0-\x1f\x7f-\x9f\u2028\u2029“”„‘’]", "", text).strip())


@settings(max_examples=25)
@given(st.sampled_from(list(OWN)), TEXT, LINE.filter(bool))
@example("sge", "\n#$ -x\n", "a'b\"c\\")
def test_any_text_stays_text(backend, name, text):
    name = name.replace("/", "").replace("\0", "") + "x"
    scratch = re.sub(r"\$+(?=[A-Za-z_{])", "", "/" + text)
    given = {"python": [*PRINT_ARGUMENTS, text], "scratch": scratch, "queue": text, "account": text}
    try:
        Spec.load(backend, **given)
    except ConfigError:
        assume(False)
    with tempfile.TemporaryDirectory() as folder:
        run_dir = Path(folder).resolve() / name
        code, log, script = run(run_dir.parent, name, backend, **given)
        assert code == 0
        launcher = ["-m", "daskrig._worker", f"{run_dir}/private/launch.json", "job-1"]
        assert log.split("\0") == [scratch, str(run_dir), text, *launcher, ""]
        assert not list(Path(folder).rglob("bad"))
    dialect, job, _ = prepare(backend, **given)
    directives = [line for line in script.split("\n") if line.lstrip().startswith("#")][1:]
    assert len(directives) == len(dialect.directives(job))
    if backend != "htcondor":
        words = [word for line in directives for word in shlex.split(line)]
        words += dialect.submit_command(job)
        assert (
            sum(word in (text, f"--partition={text}", f"--account={text}") for word in words) >= 2
        )


@pytest.mark.parametrize("name", ["queue", "account", "qos", "scratch"])
def test_a_newline_cannot_add_a_directive(name):
    with pytest.raises(ConfigError, match="line break"):
        Spec.load("slurm", **{name: "a\n#SBATCH --exclusive"})


@pytest.mark.parametrize(
    ("scratch", "expanded"),
    [
        ("$ON_NODE/a b", "x $y */a b"),
        ("/s/${ON_NODE}_1/$UNSET", "/s/x $y *_1/"),
        ("${UNSET:-/tmp}/$(id)`id`", "/tmp/$(id)`id`"),
        ("${UNSET:-$(id)}", "${UNSET:-$(id)}"),
    ],
)
def test_variables_in_scratch_expand_on_the_node_and_nothing_else_does(tmp_path, scratch, expanded):
    assert run(tmp_path, scratch=scratch)[1].split("\0")[0] == expanded


@pytest.mark.parametrize(
    ("prologue", "code"),
    [
        (["false", "true"], 1),
        (["true\n(exit 4)\ntrue"], 4),
        (["no_such_module load x", "true"], 127),
        (["cd /no/such/folder && true", "true"], 1),
        (["false | cat", "true"], 1),
        (["false; true"], 1),
        (["source /no/such/file", "true"], 1),
        (["module() { return 5; }", "module load x", "true"], 5),
        (["if true; then", "  false", "  true", "fi"], 1),
        (["exit 7"], 7),
        (["if then"], 2),
    ],
)
def test_any_failing_line_of_the_prologue_fails_the_job(tmp_path, prologue, code):
    exit_code, log, _ = run(tmp_path, prologue=prologue)
    assert exit_code == code
    assert log.endswith(f"exit code {code}\n")
    assert "daskrig._worker" not in log


@pytest.mark.parametrize(
    "prologue",
    [
        ["printf 'false\\ntrue\\n' >rc", "source ./rc"],
        ["module() { false; true; }", "module load x"],
        ["[ -f /no/such/file ] && source /no/such/file"],
        ["false || true", "echo $UNSET # it's && fine"],
        ["true &&", "  true", "true && \\", "  true"],
        ["cat >file <<END", "a && b", "END", 'test "$(cat file)" = "a && b"'],
        ["case a in", "  a) true && true ;;", "esac"],
        ["export A=1\r\ntest $A = 1\r\n"],
    ],
)
def test_a_prologue_that_works_in_a_shell_works_in_a_job(tmp_path, prologue):
    code, log, _ = run(tmp_path, prologue=prologue)
    assert code == 0, log
    assert "daskrig._worker" in log


def test_a_job_that_starts_after_its_run_exits_at_once(tmp_path):
    run(tmp_path, prologue=["touch ran"])
    (tmp_path / "run" / "ran").unlink()
    (tmp_path / "run" / "private" / "launch.json").unlink()
    assert subprocess.run(["bash", tmp_path / "job.sh"]).returncode == 0
    assert not (tmp_path / "run" / "ran").exists()


def test_the_command_prints_the_script_without_a_scheduler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    container = json.dumps(["apptainer", "exec", "my image.sif", "python"])
    result = CliRunner().invoke(main, ["script", "pbs", "--set", f"python={container}"])
    assert result.exit_code == 0, result.output
    assert "#PBS -l walltime=01:00:00\n#PBS -l select=1:ncpus=1:mem=2048mb\n" in result.output
    assert "\nexec apptainer exec 'my image.sif' python -m daskrig._worker " in result.output


def test_the_command_says_that_a_laptop_has_no_script():
    result = CliRunner().invoke(main, ["script", "local"])
    assert result.exit_code == 2
    assert "has no job script" in result.output

import contextlib
import os
from datetime import timedelta

import pytest
import yaml
from damaged_yaml import damaged
from hypothesis import given, settings

from daskrig import ConfigError, Env, Spec
from daskrig._spec import explain, notices, yaml_reader

SAMPLE = """\
default: laptop
profiles:
  laptop: {workers: 50%}
  hpc: {backend: SLURM, account: 0123, walltime: 12:00:00, memory: 7 GiB, qos: géo}
  hpc-big:
    extends: hpc
    memory: 60GiB  # the large nodes
    max-pending: 100
    prologue: module load python
"""


either_parser = pytest.mark.usefixtures("_either_parser")


@pytest.fixture(params=["libyaml", "python"])
def _either_parser(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(yaml_reader, "_LOADER", yaml.BaseLoader)


@either_parser
@pytest.mark.parametrize(
    ("content", "name"),
    [
        (SAMPLE.encode(), "daskrig.yaml"),
        (SAMPLE.encode(), "daskrig.yml"),
        (SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"), "daskrig.yaml"),
        (SAMPLE.encode("utf-16"), "daskrig.yaml"),
        (f"---\n{SAMPLE}---\n".encode(), "daskrig.yaml"),
    ],
    ids=["plain", "yml", "windows", "utf-16", "dashes"],
)
def test_a_file_means_the_same_however_it_was_saved(write, content, name):
    write(content, name)
    spec = Spec.load("hpc-big")
    assert (spec.backend, spec.account, spec.qos) == ("slurm", "0123", "géo")
    assert (spec.walltime, spec.memory, spec.max_pending) == (timedelta(hours=12), 60 * 2**30, 100)
    assert (type(spec.account), spec.prologue) == (str, ("module load python",))


def test_later_sources_win_and_each_value_tells_its_origin(write, monkeypatch):
    path = write(SAMPLE)
    monkeypatch.setenv("DASKRIG_ACCOUNT", "variable")
    monkeypatch.setenv("DASKRIG_QOS", "variable")
    monkeypatch.setenv("DASKRIG_MEMORY", "")
    monkeypatch.setenv("DASKRIG_WORKERS", "[2, 20]")
    rows = {row.name: row[1:3] for row in explain(Spec.load("hpc-big", qos="mine"))}
    assert rows["threads"] == ("1", "default")
    assert rows["walltime"] == ("12 h", f"{path}, line 4 (profile hpc)")
    assert rows["memory"] == ("60 GiB", f"{path}, line 7 (profile hpc-big)")
    assert rows["account"] == ("variable", "$DASKRIG_ACCOUNT")
    assert rows["workers"] == ("2-20", "$DASKRIG_WORKERS")
    assert rows["qos"] == ("mine", "keyword")


def test_the_target_wins_over_the_variable_and_that_over_the_default(write, monkeypatch):
    write(SAMPLE)
    assert Spec.load().workers == 4
    assert Spec.load("local").workers == Spec().workers == 8
    monkeypatch.setenv("DASKRIG_PROFILE", "hpc")
    assert Spec.load().account == "0123"
    assert Spec.load("laptop").account is None
    monkeypatch.setenv("DASKRIG_PROFILE", "sge")
    assert Spec.load().backend == "sge"


def test_the_nearest_file_wins_and_parent_folders_are_not_read(write, monkeypatch, tmp_path):
    for folder in ("site/daskrig", "user/daskrig", ".", "named"):
        write(f"profiles: {{p: {{queue: {folder}}}}}", f"{folder}/daskrig.yaml")
        if folder == "named":
            monkeypatch.setenv("DASKRIG_CONFIG", str(tmp_path / "named/daskrig.yaml"))
        assert Spec.load("p").queue == folder
    monkeypatch.delenv("DASKRIG_CONFIG")
    monkeypatch.chdir(tmp_path / "site")
    assert Spec.load("p").queue == "user/daskrig"


def test_a_profile_may_extend_the_one_it_hides(write):
    assert Spec.load("janelia").cancel_args == ("-d",)
    write("profiles: {janelia: {extends: janelia, account: lab, scratch: null}}")
    spec = Spec.load("janelia")
    assert (spec.backend, spec.rate, spec.account, spec.scratch) == ("lsf", 0.07, "lab", None)


def test_a_profile_named_after_a_back_end_holds_its_defaults(write):
    write("profiles: {slurm: {account: geo}}")
    assert (Spec.load("slurm").backend, Spec.load("slurm").account) == ("slurm", "geo")


@either_parser
def test_anchors_merge_and_dask_values_keep_their_types(write):
    write("""
        profiles:
          a: &a {queue: None, qos: low, dask: {x: {spill: false, n: 3, f: 0.8, t: 1:30, s: "3"}}}
          b: {qos: high, <<: *a}
    """)
    spec = Spec.load("b")
    assert (spec.queue, spec.qos) == (None, "high")
    assert spec.dask == {"x": {"spill": False, "n": 3, "f": 0.8, "t": "1:30", "s": "3"}}


def test_all_mistakes_come_together_with_file_line_and_setting(write, refusal, monkeypatch):
    path = write("""
        defualt: a
        profiles:
          a:
            walltme: 2h
            memory: 4000
          b: {workers: many}
    """)
    monkeypatch.setenv("DASKRIG_WORKER", "3")
    message = refusal("a", threads=0)
    assert "6 mistakes" in message
    assert f"{path}, line 1: unknown key 'defualt'. Did you mean 'default'?" in message
    assert "line 4 (profile a): unknown setting 'walltme'. Did you mean 'walltime'?" in message
    assert f"{path}, line 5 (profile a): memory: '4000' has no unit" in message
    assert "line 6 (profile b): workers: " in message
    assert "$DASKRIG_WORKER is not a setting. Did you mean DASKRIG_WORKERS?" in message


def test_a_mistake_in_another_profile_is_only_a_notice(write):
    write("profiles: {a: {}, b: {wokers: 2}}")
    assert "'wokers'" in notices(Spec.load("a"))[0]


def test_variables_that_are_no_settings_are_left_alone(monkeypatch):
    for name in ("DASKRIG_JOB", "DASKRIG_JOB_QUEUE", "DASKRIG_SOMETHING_ELSE"):
        monkeypatch.setenv(name, "x")
    assert Spec.load() == Spec()


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@either_parser
@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("profiles: {a: {extends: b}, b: {extends: a}}", "a -> b -> a"),
        ("profiles: {a: {extends: a}}", "a -> a"),
        ("profiles: {a: {extends: bigg}, big: {}}", "Did you mean 'big'?"),
        ("profiles: {a: {extends: slurm}}", "`backend: slurm`"),
        ("profiles: {a: {queue:big}}", "space after the colon"),
        ("profiles:\n  a:\n    queue: x\n    queue: y", "line 4: 'queue' is also given on line 3"),
        ("profiles: {a: {max-pending: 1, max_pending: 2}}", "given twice"),
        ("profiles:\n  a:\n    directives:\n      - #SBATCH --exclusive", "quote the line"),
        ("profiles:\n  a:\n  queue: x", "Check the indentation"),
        ("profiles:\n\ta: {}", "Indent with spaces"),
        ("default:\xa0a\nprofiles: {a: {}}", "Line 1 holds a no-break space"),
        ("workers: 4", "belongs in a profile"),
        ("- a", "expected `profiles:`"),
        ("profiles: {a: !!python/object/apply:os.getcwd []}", "tags"),
        ("profiles: {a: {}}\n---\nprofiles: {}", "second YAML document"),
        ("#\nprofiles: {a: {qos: géo}}".encode("latin-1"), "line 2: this is not UTF-8"),
        pytest.param("#" * 300_000, "limit of 256 KiB", id="large"),
        pytest.param("[" * 100_000, "limit of 20", id="deep", marks=pytest.mark.slow),
        pytest.param(BOMB, "limit of 50,000 values", id="bomb"),
        pytest.param(f"a: &a {'x' * 9999}\nb: [{'*a, ' * 999}]", "1 MiB", id="long-aliases"),
        ("a: &a [*a]", "alias"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(write, refusal, content, advice):
    path = write(content)
    message = refusal("a")
    assert advice in message
    assert str(path) in message


REPEATS = """\
profiles:
  site:
    dask: &tuned
      distributed:
        comm.timeouts.tcp: 10s
        comm.timeouts.tcp: 20s
  a:
    extends: site
    dask: {<<: *tuned}
    setup:
      - env:
          MODE: slow
          mode: another variable
          MODE: fast
    pools:
      gpu: {resources: {GPU: 1, GPU: 2}}
  b:
    dask: {<<: {array.chunk-size: 1MB}, array.chunk-size: 2MB}
"""


@either_parser
def test_a_key_that_is_repeated_inside_a_value_gets_a_notice_with_both_lines(write):
    path = write(REPEATS)
    spec = Spec.load("a")
    assert spec.dask["distributed"]["comm.timeouts.tcp"] == "20s"
    assert spec.setup == (Env(MODE="fast", mode="another variable"),)
    assert [notice for notice in notices(spec) if "also given" in notice] == [
        f"{path}, line {line}: {key!r} is also given on line {earlier}. "
        "Only the last value is used. Keep one."
        for line, key, earlier in [(6, "comm.timeouts.tcp", 5), (14, "MODE", 12), (16, "GPU", 16)]
    ]
    assert notices(Spec.load("b")) == []


def test_a_named_file_that_is_missing_or_doubled_is_an_error(write, refusal, monkeypatch):
    monkeypatch.setenv("DASKRIG_CONFIG", "absent.yaml")
    assert "$DASKRIG_CONFIG names absent.yaml" in refusal()
    monkeypatch.delenv("DASKRIG_CONFIG")
    write("", "daskrig.yaml")
    assert Spec.load().backend == "local"
    write("", "daskrig.yml")
    assert "Keep one" in refusal()


@either_parser
def test_a_syntax_error_does_not_quote_the_line(write, refusal):
    write("profiles:\n  a:\n    setup: [{env: {TOKEN: 'hunter2}}]")
    assert "hunter2" not in refusal("a")


@pytest.mark.slow
@either_parser
@settings(max_examples=50)
@given(damaged(SAMPLE))
def test_any_damage_to_a_file_is_read_or_a_config_error(write, text):
    write(text.encode())
    with contextlib.suppress(ConfigError):
        assert explain(Spec.load("hpc-big"))


def test_setup_entries_reach_the_steps_as_text_and_are_not_echoed(write, refusal):
    write("profiles: {a: {setup: {env: {ID: 0123}}}, b: {setup: [{env: A}, {evn: hunter2}]}}")
    (step,) = Spec.load("a").setup
    assert (step, type(step.values["ID"])) == (Env(ID="0123"), str)
    assert refusal("b").endswith("(profile b): setup: step 2: no such step. Did you mean `env`?")


@pytest.mark.parametrize("how", ["anyone can write it", "it belongs to another user"])
@pytest.mark.parametrize(
    "line",
    [
        "prologue: echo hello",
        "Submit-Args: --hold",
        "python: /bin/true",
        "setup: [install: numpy]",
        "dask: {distributed.worker.preload: [hello]}",
    ],
)
def test_code_in_a_strangers_file_is_refused_until_the_file_is_named(
    write, refusal, monkeypatch, how, line
):
    path = write(f"profiles:\n  plain: {{backend: slurm}}\n  hpc:\n    extends: plain\n    {line}")
    if how == "anyone can write it":
        path.chmod(0o666)
    elif os.getuid() == 0:
        os.chown(path, 54321, -1)
    else:
        monkeypatch.setattr(os, "getuid", lambda: 54321)
    assert how in refusal("hpc") and f"DASKRIG_CONFIG={path}" in refusal("hpc")
    assert Spec.load("plain").backend == "slurm"
    monkeypatch.setenv("DASKRIG_CONFIG", str(path))
    assert Spec.load("hpc").backend == "slurm"

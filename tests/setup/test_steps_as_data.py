import pickle

import pytest
import scripts
from hypothesis import given, settings
from hypothesis import strategies as st

import daskrig
from daskrig import Aws, ConfigError, Env, Install, Preload, Secret, Upload
from daskrig._forwarding import capture
from daskrig._setup.protocol import PlanStep, StepFailed, StepProgress
from daskrig._setup.state import SetupState
from daskrig._spec.steps_in_profiles import from_data


def test_a_profile_can_hold_every_step_that_is_plain_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PLACE", "/data")
    (tmp_path / "daskrig.yaml").write_text(
        """
        profiles:
          mine:
            setup:
              - env: [AWS_*, {ID: 0123, FLAG: yes}]
              - upload: $PLACE/analysis.py
              - secret: {path: token, env: TOKEN_FILE}
              - aws
              - aws: survey
              - install: [a==1, b]
        """
    )
    steps = daskrig.Spec.load("mine").setup
    assert steps == (
        Env("AWS_*", ID="0123", FLAG="yes"),
        Upload("/data/analysis.py"),
        Secret(tmp_path / "token", env="TOKEN_FILE"),
        Aws(),
        Aws("survey"),
        Install("a==1", "b"),
    )
    assert pickle.loads(pickle.dumps(steps)) == steps


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Env("TOKEN=hunter2"), 'Env\\(NAME="value"\\)'),
        (lambda: Env({"TOKEN": "hunter2"}), "as keywords"),
        (lambda: Env(TOKEN=["hunter2"]), "TOKEN must be text"),
        (lambda: Env(TOKEN="hunter2\0"), "NUL"),
        (lambda: Install("a\nhunter2"), "argument of its own"),
        (lambda: Install(["hunter2"]), "one by one"),
        (lambda: Aws(endpoint="hunter2"), "must be a URL"),
        (lambda: Preload("model", "hunter2"), "takes a function"),
        (lambda: from_data({"uplaod": "hunter2"}), "Did you mean `upload`"),
        (lambda: from_data({"aws": {"key": "hunter2"}}), "no such field"),
        (lambda: from_data("hunter2"), "a step is"),
    ],
)
def test_a_mistaken_step_is_explained_without_its_value(make, message):
    with pytest.raises(ConfigError, match=message) as caught:
        make()
    assert "hunter2" not in str(caught.value)


scalars = st.sampled_from(["env", "upload", "secret", "aws", "install", "path", ""]) | st.text(
    "a=~$ \0\n", max_size=3
)


@settings(max_examples=40)
@given(
    st.recursive(
        scalars | st.none(),
        lambda x: st.lists(x, max_size=2) | st.dictionaries(scalars, x, max_size=2),
        max_leaves=5,
    )
)
def test_any_entry_gives_a_step_or_a_message(entry):
    try:
        assert repr(from_data(entry)).startswith(("Env(", "Upload(", "Secret(", "Aws(", "Install("))
    except ConfigError as error:
        assert str(error)


@pytest.mark.parametrize(
    ("passed_elsewhere", "call_raised", "kept"),
    [(False, False, "an"), (True, True, "an"), (True, False, "abcn")],
)
def test_a_failed_step_is_dropped_unless_workers_depend_on_it(passed_elsewhere, call_raised, kept):
    state = SetupState()
    state.begin([PlanStep(key, key) for key in "abc"])
    for step in "abc" if passed_elsewhere else "":
        state.progressed("good", StepProgress(1, step))
    state.failed("bad", StepFailed(1, "b", "no", stays=True))
    assert state.refusal
    if call_raised:
        state.reject()
    state.begin([PlanStep("n", "n")])
    assert ("".join(step.key for step in state.steps), state.refusal) == (kept, "")


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 10**4), st.floats(0, 1)), max_size=20))
def test_output_never_passes_its_burst_and_rate(bursts):
    allowance, now, passed = capture.RateLimit(0.0), 0.0, 0
    for lines, pause in bursts:
        now += pause
        while lines and allowance.spend(10, now):
            passed, lines = passed + 1, lines - 1
    assert passed >= min(capture.BURST_LINES, sum(lines for lines, _ in bursts))
    assert passed <= capture.BURST_LINES + now * capture.LINES_PER_SECOND


@pytest.mark.slow
def test_a_worker_runs_steps_without_the_libraries_that_only_daskrig_needs(tmp_path):
    script = """
        import sys
        sys.modules.update(dict.fromkeys(["msgspec", "platformdirs", "threadpoolctl"]))
        import daskrig._setup.agent, daskrig._setup.aws, daskrig._setup.install
        print(daskrig.preloaded.__name__, daskrig.Preload.__name__)
    """
    assert scripts.run(tmp_path, script)[0].split() == ["preloaded", "Preload"]

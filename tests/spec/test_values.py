import contextlib
import math
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskrig import ConfigError, Spec
from daskrig._spec import explain, parse_duration, parse_size
from daskrig._spec.settings import SETTINGS

GIB = 2**30


@pytest.mark.parametrize(
    ("name", "spellings", "meaning"),
    [
        ("memory", ["7GiB", "7 GiB", "7g", "7G", " 7gib ", "7Gi", "7168M", "7\xa0GiB"], 7 * GIB),
        ("memory", ["1.1GB", "1100 MB", "1.1gb", "1100000000B"], 1_100_000_000),
        (
            "walltime",
            ["1h30m", "90min", "1.5h", "01:30:00", "1 hour, 30 minutes", "0-1:30", "00:90:00"],
            timedelta(minutes=90),
        ),
        ("walltime", ["1-12:00:00", "36:00:00", "1d12h", "1:12:00:00"], timedelta(hours=36)),
        ("lifetime", ["2s", 2, 2.0, "2", "2000ms", timedelta(seconds=2)], timedelta(seconds=2)),
        ("lifetime", [None, "", "none"], None),
        ("workers", [8, "8", 8.0, np.int64(8)], 8),
        ("workers", [(2, 20), [2, 20], "2-20", "2 – 20", "2..20", ["2", "20"]], (2, 20)),
        ("ports", ["10000-10100", "10000:10100", (10000, 10100)], (10000, 10100)),
        ("tls", [False, "no", "OFF", "false", 0], False),
        ("dashboard", [8787, "8787", ":8787"], ":8787"),
        ("log_level", ["INFO", "info", 20, "20"], 20),
        ("account", ["0123", " 0123\n"], "0123"),
        ("account", [123], "123"),
        ("queue", ["default"], "default"),
        ("memory_request", ["none", "None"], "none"),
        ("prologue", ["module load x", ["module load x"], "module load x\r\n"], ("module load x",)),
        ("directives", ["-C a\n--exclusive\n", ["-C a", "--exclusive"]], ("-C a", "--exclusive")),
        ("submit_args", ["-a 'b c'", ["-a", "b c"]], ("-a", "b c")),
        ("hosts", ["a, me@b", "a me@b", ["a", "me@b"]], ("a", "me@b")),
        ("python", ["apptainer exec x.sif py"], ("apptainer", "exec", "x.sif", "py")),
        ("python", ["/my env/python", Path("/my env/python")], ("/my env/python",)),
        ("python", [f"'{sys.executable}' -u"], (sys.executable, "-u")),
        ("scratch", ["/scratch/$USER"], "/scratch/$USER"),
        ("resources", [{"GPU": 1}, "GPU=1", {"GPU": "1"}], {"GPU": 1}),
        ("runs_dir", ["~/runs", "$HOME/runs"], Path.home() / "runs"),
    ],
)
def test_values_are_taken_as_people_type_them(name, spellings, meaning):
    for spelling in spellings:
        assert getattr(Spec.load("SLURM", **{name: spelling}), name) == meaning, spelling


@pytest.mark.parametrize(
    ("name", "values"),
    [
        (
            "workers",
            [-1, "-1", True, 2.5, math.nan, (5, 2), (0, 0), (1, 2, 3), "0%", "150%", 10**9],
        ),
        ("threads", [0, -2, True, "two", math.inf, 10**5000]),
        ("memory", ["0GB", "-1GB", "7 gigs", "1,5GB", "1,500MB", True, math.nan, "7GB 3MB"]),
        ("walltime", ["0h", "-1h", "1h30", "1h1h", "1:75:00", timedelta(0), "99999999d"]),
        ("lifetime", [0, -1, True, math.nan, math.inf, "3:59"]),
        ("rate", [-1, math.nan, True, "1e999"]),
        ("ports", ["0-10", "20-10", "1-70000"]),
        ("queue", ["a\n#SBATCH --exclusive", "a\0", ["a"], True, "“compute”"]),
        ("hosts", ["-oProxyCommand=x"]),
        ("resources", [{"GPU": -1}, ["GPU"]]),
        ("tls", ["maybe", 2]),
        ("submit_args", ["'open"]),
    ],
)
def test_an_impossible_value_is_refused_by_name(refusal, name, values):
    for value in values:
        assert refusal("slurm", **{name: value}).startswith(f"{name}: ")


@pytest.mark.parametrize(
    ("name", "value", "choices"),
    [
        ("memory", 4000, ["4000MiB", "4000GiB"]),
        ("memory", 4e9, ["4000000000B"]),
        ("walltime", "3:59", ["3h59m", "3m59s"]),
        ("walltime", 90, ["90min", "90s"]),
    ],
)
def test_an_ambiguous_value_is_refused_with_spellings_that_work(refusal, name, value, choices):
    for choice in choices:
        assert repr(choice) in refusal("slurm", **{name: value})
        assert getattr(Spec.load("slurm", **{name: choice}), name)


@settings(max_examples=30)
@given(st.integers(1, 10**8))
def test_a_shown_duration_can_be_typed_back(seconds):
    spec = Spec(backend="slurm", walltime=timedelta(seconds=seconds))
    (shown,) = (row.text for row in explain(spec) if row.name == "walltime")
    assert parse_duration(shown) == spec.walltime


@pytest.mark.parametrize("text", ["7 GiB", "1.25 GiB", "1070 MiB", "15 GB", "1.25 GB", "250 MB"])
def test_a_size_is_shown_as_it_was_typed(text):
    rows = explain(Spec(backend="slurm", memory=text))
    assert [row.text for row in rows if row.name == "memory"] == [text]


def spelled(marks):
    numbers = st.text("0019.", max_size=25)
    return st.lists(st.tuples(numbers, st.sampled_from(marks)).map("".join), max_size=4).map(
        "".join
    )


sizes = spelled(["", " ", "B", "k", "GB", "GiB", " Pi", "e", "e-", "%", "-"])
times = spelled(["", " ", ":", ":", "-", "ms", "s", " min, ", "h", "d", "w", "e"])


@settings(max_examples=50)
@given(sizes, times)
def test_any_size_or_duration_is_positive_or_a_config_error(size, duration):
    with contextlib.suppress(ConfigError):
        assert explain(Spec(backend="slurm", memory=size, max_memory=size))
        assert parse_size(size) > 0
    with contextlib.suppress(ConfigError):
        assert parse_duration(duration) > timedelta(0)


@given(st.integers(1, 10**6), st.integers(1, 3))
def test_decimal_sizes_are_exact(thousandths, power):
    text = f"{thousandths // 1000}.{thousandths % 1000:03}{'kMG'[power - 1]}B"
    assert parse_size(text) == thousandths * 1000 ** (power - 1)


near_misses = st.text("0123456789.:-–%, ehmsdgib+_'[]{}$~/\n\0²٣", max_size=10)
anything = st.recursive(
    near_misses | st.text() | st.integers() | st.floats() | st.booleans() | st.timedeltas(),
    lambda inner: (
        st.lists(inner | st.none() | st.binary(), max_size=3)
        | st.dictionaries(near_misses | st.integers(), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=60)
@given(st.sampled_from(["local", "slurm", "attach"]), anything)
def test_any_value_is_accepted_or_a_config_error(backend, value):
    for name in sorted(SETTINGS.keys() - {"backend", "jobqueue", "setup"}):
        with contextlib.suppress(ConfigError):
            assert repr(Spec(backend=backend, **{name: value})).isprintable()

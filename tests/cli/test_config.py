import json
import subprocess
import sys
from importlib.metadata import version

import pytest
from click.testing import CliRunner

from daskrig._cli import main


@pytest.fixture(autouse=True)
def _profile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "daskrig.yaml").write_text("profiles:\n  hpc: {backend: slurm, memory: 7 GiB}\n")


def run(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False).output


def test_config_shows_values_origins_and_unused_settings(tmp_path):
    output = run("config", "hpc", "--set", "max-pending=5", "--set", "hosts=a,b")
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert f"memory 7 GiB {tmp_path}/daskrig.yaml, line 2 (profile hpc)" in lines
    assert "walltime 1 h default" in lines
    assert "max_pending 5 --set" in lines
    assert "hosts a, b --set, unused by slurm" in lines


def test_json_holds_bytes_and_seconds_and_no_secrets():
    options = "options={size: 2, environment: {A: hunter2}}"
    settings = json.loads(run("config", "hpc", "--json", "--set", options))
    assert (settings["memory"]["value"], settings["walltime"]["value"]) == (7 * 2**30, 3600)
    assert settings["options"]["value"] == {"size": 2, "environment": {"A": "***"}}
    assert (settings["options"]["origin"], settings["options"]["used"]) == ("--set", False)


def test_a_value_cannot_send_escapes_to_the_terminal():
    assert r"echo \x1b]0;title\x07" in run("config", "hpc", "--set", "prologue=echo \x1b]0;title\a")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["config", "hcp"], "Did you mean 'hpc'?"),
        (["config", "--set", "memroy=1G"], "Did you mean 'memory'?"),
        (["config", "--set", "memory"], "--set name=value"),
        (["confg"], "Did you mean 'config'?"),
    ],
)
def test_a_users_error_is_one_message_and_status_two(arguments, advice):
    runner = CliRunner()
    runner.mix_stderr = False  # for click before 8.2
    result = runner.invoke(main, arguments, catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, "")
    assert advice in result.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["config", "hpc", "--json"]])
def test_help_and_config_import_neither_dask_nor_numpy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "daskrig", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "click" in imported) == (0, True)
    assert not imported & {"dask", "distributed", "numpy"}


def test_the_version_is_the_packages():
    assert run("--version") == f"daskrig {version('daskrig')}\n"

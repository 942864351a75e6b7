import pytest
from made_up_runs import command, steady


@pytest.mark.parametrize("name", ["status", "report", "logs"])
def test_runs_are_looked_for_where_the_settings_put_them(tmp_path, monkeypatch, name):
    run = steady(tmp_path / "runs").end()
    (run.path / "workers" / "1.log").write_text(run.name)
    monkeypatch.chdir(tmp_path)
    result = command(name, "--set", "runs_dir=nowhere")
    assert (result.exit_code, "There are no runs in" in result.stderr) == (2, True)
    (tmp_path / "daskrig.yaml").write_text(f"profiles:\n  hpc: {{runs_dir: {tmp_path}/runs}}")
    assert run.name in command(name, "hpc").stdout
    monkeypatch.setenv("DASKRIG_RUNS_DIR", str(tmp_path / "runs"))
    assert run.name in command(name, run.name[:10]).stdout

import json
import unicodedata

import pytest
from click.testing import CliRunner
from made_up_runs import bad_night, command, steady

from daskrig._cli import main


def test_cost_is_the_rate_times_the_core_hours_booked(tmp_path):
    run = steady(tmp_path, cores=3, rate=0.9, queued=5000).end()
    usage = json.loads(command("report", run.path, "--json").stdout)["usage"]
    assert usage["cost"] == pytest.approx(0.9 * 4 * 3 * 1201 / 3600)
    assert usage["queue_waits"] == [5000] * 4


def test_text_that_the_terminal_cannot_show_is_spelled_out(tmp_path):
    arguments = ["report", str(bad_night(tmp_path, "λ→").end().path)]
    assert r"\u03bb\u2192" in CliRunner(charset="latin-1").invoke(main, arguments).stdout


def test_users_text_cannot_steer_the_terminal(tmp_path):
    run = bad_night(tmp_path, "\x1b]0;x\x07\x9b2J\r\u202e\ud800").end("killed")
    (run.path / "workers" / "\x1b[1m.log").write_bytes(b"\x1b]0;x\x07 \xff \xc2\x9b\n")
    for arguments in (["status"], ["report"], ["logs"], ["logs", "--list"], ["logs", "-w", "no"]):
        result = command(*arguments, run.path)
        text = result.stdout + result.stderr
        assert "\\x1b" in text
        assert {c for c in text if unicodedata.category(c).startswith("C")} == {"\n"}


@pytest.mark.parametrize(
    ("output", "message"), [("a.pdf", ".html, .csv or .json"), ("no/a.html", "Can't write")]
)
def test_a_bad_output_path_is_one_message(tmp_path, output, message):
    result = command("report", steady(tmp_path).end().path, "-o", tmp_path / output)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_a_report_that_cannot_be_put_in_place_leaves_no_partial_file(tmp_path):
    (taken := tmp_path / "out" / "a.csv").mkdir(parents=True)
    assert "Can't write" in command("report", steady(tmp_path).end().path, "-o", taken).stderr
    assert list(taken.parent.iterdir()) == [taken]

import csv
import json

import pytest
from made_up_runs import HOSTILE, START, bad_night, command


@pytest.mark.parametrize(
    "text", ["=1+1", "+cmd|' /C calc'!A0", "-2", "@SUM(A1)", "\t=1", ' \n=",=1']
)
def test_a_spreadsheet_finds_no_formula_in_the_csv(tmp_path, text):
    command("report", bad_night(tmp_path, text).end().path, "-o", tmp_path / "items.CSV")
    with open(tmp_path / "items.CSV", newline="") as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["function"] == f"'{text}"
    assert not any(cell.strip().startswith(tuple("=+-@")) for row in rows for cell in row.values())


def test_json_has_every_item_and_failure_with_its_text_unchanged(tmp_path):
    command("report", bad_night(tmp_path, HOSTILE).end().path, "-o", tmp_path / "items.json")
    rows = [row for row in json.loads((tmp_path / "items.json").read_text()) if row["call"] == 1]
    assert sorted(row["index"] for row in rows) == list(range(22))
    assert [row["kind"] for row in rows if row["outcome"] == "failed"] == [
        *("exception", "crash", "memory")
    ]
    assert rows[1] == {
        "call": 1,
        "function": HOSTILE,
        "index": 1,
        "item": "",
        "outcome": "finished",
        "worker": "2",
        "start": START + 61,
        "end": START + 82,
        "seconds": 21,
        "attempt": 1,
        "kind": "",
        "message": "",
    }

import json
import math
import random
import re
import zlib
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_runs import GIB, START, Story, bad_night, command, steady
from waiting import until

from daskrig import Spec, _runs
from daskrig import _events as ev
from daskrig._observe.observer import Observer
from daskrig._observe.record import item_lines, reader, recorder, schema
from daskrig._observe.record.reader import read
from daskrig._observe.report.report import RunReport
from daskrig._runs import Run

SAMPLES = Path(__file__).parents[1] / "frozen"


@settings(max_examples=15)
@given(st.permutations(range(30)), st.lists(st.floats(0, 1e4), min_size=30, max_size=30), st.data())
def test_items_come_back_as_they_ran(tmp_path, order, seconds, data):
    story = Story(tmp_path)
    story.at(0, ev.CallStarted(1, "map", "f", 30))
    cuts = [0, *sorted(data.draw(st.sets(st.integers(1, 29)))), 30]
    expected = []
    for start, end in pairwise(cuts):
        event = ev.ItemsFinished(
            1, f"w{start}", order[start:end], START + start, seconds[start:end], {order[start]: 2}
        )
        story.at(start, event)
        expected += [
            (order[at], start + sum(seconds[start:at]), seconds[at], 1 + (at == start))
            for at in range(start, end)
        ]
    items = read(story.end()).calls[1].items[["index", "start", "seconds", "attempts"]]
    np.testing.assert_allclose(items.tolist(), expected, rtol=1e-6, atol=1e-6)


def test_a_million_tiny_items_are_all_kept_in_a_few_megabytes(tmp_path):
    story = Story(tmp_path)
    story.at(0, ev.CallStarted(1, "map", "f", 10**6))
    for at in range(0, 10**6, 20_000):
        story.items("1", range(at, at + 20_000), at / 1e6, 1e-6)
    assert (read(story.end()).calls[1].items["index"] == np.arange(10**6)).all()
    assert story.record.stat().st_size < 6e6


@pytest.mark.parametrize("batch", [10, 1000])
def test_past_the_budget_totals_and_the_slowest_items_stay_exact(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(item_lines, "ITEM_BYTES", 10_000)
    story, seconds = Story(tmp_path), np.random.default_rng(0).lognormal(-8, 2, 30_000)
    story.at(0, ev.CallStarted(1, "map", "f", len(seconds)))
    for at in range(0, len(seconds), batch):
        story.items("1", range(at, at + batch), story.now, seconds[at : at + batch].tolist())
    history = read(story.end())
    call = history.calls[1]
    assert len(call.items) < 3000
    assert call.done == call.histogram.total() == len(seconds)
    assert call.seconds == pytest.approx(seconds.sum())
    assert history.spans["busy"].sum() == pytest.approx(seconds.sum(), rel=1e-3)
    slowest = np.sort(call.items, order="seconds")[-50:]
    assert slowest["index"].tolist() == seconds.argsort()[-50:].tolist()
    assert slowest["start"] == pytest.approx(
        (seconds.cumsum() - seconds)[slowest["index"]], abs=1e-3
    )
    assert (
        "kept only as totals" in command("report", story.run.path, "-o", tmp_path / "a.csv").stderr
    )


def test_a_slow_item_is_kept_though_an_earlier_one_had_its_index(tmp_path, monkeypatch):
    monkeypatch.setattr(item_lines, "ITEM_BYTES", 0)
    story = Story(tmp_path)
    for call, seconds in enumerate([10, 500]):
        story.at(story.now + 10, ev.CallStarted(call, "submit", "f", 1))
        story.items("1", [0], story.now, seconds, call)
        story.at(story.now + 10, ev.CallEnded(call, "finished"))
    assert read(story.end()).calls[1].items["seconds"].tolist() == [10, 500]


def test_a_week_of_samples_stays_small_and_keeps_its_peak(tmp_path, monkeypatch):
    monkeypatch.setattr(item_lines, "_BYTES_PER_DOUBLING", 4_000)
    story, sizes = Story(tmp_path), []
    for step in range(7 * 288):
        peak = 5 * GIB if step == 1800 else GIB
        story.at(300 * step, *(ev.WorkerSampled(name, GIB, peak, step) for name in "abcde"))
        sizes.append(story.record.stat().st_size if step else 0)
    assert sizes[-1] - sizes[len(sizes) // 2] < 6_000
    assert read(story.end()).workers["c"].peak == 5 * GIB


def test_every_failure_of_a_flood_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(item_lines, "PLAIN_FAILURE_BYTES", 10_000)
    monkeypatch.setattr(item_lines, "TRACEBACK_BYTES", 10_000)
    story = Story(tmp_path)
    story.at(0, ev.CallStarted(1, "map", "f", 6_001))
    for index in range(6_000):
        message = f"raised KeyError: {index}"
        story.failure(index / 100, index, message=message, traceback=f'  File "a.py"\n{message}')
    story.failure(
        200, 6_000, message="raised OSError: late", traceback='  File "b.py"\nOSError: late'
    )
    report = story.report()
    assert [f.message for f in report.history.failures[:-1]] == [
        f"raised KeyError: {index}" for index in range(6_000)
    ]
    assert [(found.title, found.trace.split()[1]) for found in report.summary.findings] == [
        ("6,000 items of f raised KeyError", '"a.py"'),
        ("1 item of f raised OSError", '"b.py"'),
    ]
    assert story.record.stat().st_size < 150_000


@pytest.mark.parametrize("kind", ["submit", "map"])
def test_endless_small_calls_share_one_entry(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(recorder, "SEPARATE_CALLS", 10)
    story = Story(tmp_path)
    for call in range(500):
        story.at(0, ev.CallStarted(call, kind, "f", 1))
        story.items("1", [0], 0, 0.001, call)
        story.at(0, ev.CallEnded(call, "finished"))
    report = story.report()
    assert len(report.history.calls) == {"submit": 1, "map": 11}[kind]
    assert report.summary.headline.startswith("All 500 items finished")


def test_secrets_are_left_out_of_the_run_folder(tmp_path):
    spec = Spec(
        backend="slurm",
        prologue=["export API_TOKEN=hunter2"],
        dask={
            "distributed.comm.tls.client.key": "hunter2",
            "distributed": {"worker": {"preload": ["login('hunter2')"]}},
            "vendor.id": "hunter2",
        },
        progress=False,
    )
    run = _runs.create(tmp_path)
    observer = Observer(spec, run, ev.Bus())
    distributed = {
        "comm": {"tls": {"client": {"key": "hunter2"}}, "timeouts": {"tcp": "31s"}},
        "nanny": {"environ": {"ANY": "hunter2"}, "pre-spawn-environ": {"ANY": "hunter2"}},
        "worker": {"preload": ["login('hunter2')"]},
        "dashboard": {"link": "https://me:hunter2@host/"},
        "notes": ["https://me:a hunter2@host/", "https://a/?b=hunter2", "-----BEGIN X\nhunter2"],
    }
    observer.describe(
        {"distributed": distributed, "vendor": {"id": "hunter2"}}, "tls://me:hunter2@a:1"
    )
    observer.close()
    observer.close()
    assert not any(b"hunter2" in p.read_bytes() for p in run.path.rglob("*") if p.is_file())
    dask = read(run).dask
    assert dask.config["distributed"]["comm"]["timeouts"] == {"tcp": "31s"}
    assert {"python", "daskrig", "distributed"} <= set(dask.versions)
    for name in (_runs.RECORD, _runs.SNAPSHOT):
        assert (run.path / name).stat().st_mode & 0o777 == 0o600


def test_a_record_that_cannot_be_written_costs_one_notice(tmp_path, capsys):
    run, bus = _runs.create(tmp_path), ev.Bus()
    (run.path / _runs.RECORD).mkdir()
    observer, heard = Observer(Spec(progress=False), run, bus), []
    until(lambda: heard.append(capsys.readouterr().err) or "\n" in "".join(heard))
    bus.emit(ev.Notice("Still\x1b[2J here"))
    observer.close()
    first, second = ("".join(heard) + capsys.readouterr().err).splitlines()
    assert first.startswith("daskrig: Could not write the record")
    assert second == "daskrig: Still\\x1b[2J here"
    assert "it closed the cluster" in command("status", run.path).stdout


def test_a_closed_run_whose_record_broke_off_is_not_called_killed(tmp_path):
    story = steady(tmp_path, memory="16GiB")
    story.end()
    story.record.write_text(story.record.read_text()[:-10])
    report = RunReport(story.run)
    assert (report.history.state, report.history.damaged, report.advice.tips) == ("closed", 1, [])


def test_a_record_from_a_later_release_is_read_if_its_format_is_ours(tmp_path):
    run = bad_night(tmp_path).end()
    before, path = RunReport(run).text(), run.path / _runs.RECORD
    lines = [json.loads(line) | {"new": [1]} for line in path.read_text().splitlines()]
    for line in lines:
        for name in ("rows", "settings", "names"):
            for row in line.get(name, ()):
                row.append("a new column")
    path.write_text("".join(json.dumps(line) + "\n" for line in [*lines, {"type": "novel"}]))
    assert RunReport(run).text() == before
    path.write_text('{"type": "run", "format": 2}\n')
    result = command("report", run.path)
    assert (result.exit_code, "Upgrade daskrig" in result.stderr) == (2, True)


def test_a_record_from_the_first_release_still_opens(tmp_path):
    """Never edit these samples. A new format gets new ones beside them."""
    run = SAMPLES / "format-1-slurm"
    text = " ".join(command("report", run, "-o", tmp_path / "a.html").stdout.split())
    assert text.startswith("204 of 206 items finished, 2 failed.")
    for words in ("SIGSEGV", "ran out of memory", "3 jobs expired", "7.1 core-minutes"):
        assert words in text
    assert "8 × 12 tiles" in (tmp_path / "a.html").read_text()
    assert "hillshade: 96/96" in command("status", run).stdout

    history = read(_runs.Run(SAMPLES / "format-1-killed"))
    assert (history.state, history.damaged) == ("killed", 0)
    call = history.calls[1]
    assert (call.done, call.restored, call.failed, len(call.items)) == (300, 7, 2, 150)
    assert call.items[3].tolist() == (3, 0, 1.75, 0.25, 2)
    assert history.failures[1].message == "raised OSError: 2"
    assert history.errors[0].error == "SetupError"


def test_the_status_has_the_fields_of_the_first_release(tmp_path):
    released = json.loads((SAMPLES / "format-1-slurm" / _runs.SNAPSHOT).read_text())
    written = json.loads((bad_night(tmp_path).end().path / _runs.SNAPSHOT).read_text())
    assert released.keys() <= written.keys()
    for rows in ("calls", "failures"):
        assert released[rows][0].keys() <= written[rows][0].keys()


def test_a_stream_too_long_to_count_is_recorded_as_endless(tmp_path):
    story = Story(tmp_path)
    story.at(0, ev.CallStarted(1, "stream", "f", 2**63 - 1))
    story.items("1", [0], 0, 1)
    assert story.report().summary.headline == "1 item finished in 1 s"
    assert "f: 1 done" in command("status", story.run.path).stdout


def test_a_compression_bomb_is_only_a_damaged_line(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "LONGEST_LINE", 2**16)
    story, line = bad_night(tmp_path), schema.encode(schema.NoticeLine(text="a" * 2**17), 1)
    story.at(1, schema.PackedLine(zlib.compress(line.encode())))
    report = story.report()
    assert report.history.damaged == 1
    assert "1 line of the record could not be read" in report.text()


DAMAGED_RECORDS = 12
ODD = [None, True, -1, 0, 1, 2**53, 2**70, 1e-300, 1e10, math.nan, "", "x", [], [[]], {}, [0, 0]]


def mutate(value, chance):
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutate(value[key], chance)
        return value
    return json.loads(json.dumps(chance.choice(ODD)))


def damaged(text, chance):
    lines = [json.loads(line) for line in text.splitlines() if line.endswith("}")]
    for _ in range(chance.choice([1, 10, 100])):
        at = chance.randrange(len(lines))
        lines[at] = mutate(lines[at], chance)
    if chance.random() < 0.3:
        lines = chance.choices(lines, k=len(lines))
    data = bytearray("".join(json.dumps(line) + "\n" for line in lines).encode())
    for _ in range(chance.choice([0, 0, 5])):
        data[chance.randrange(len(data))] = chance.randrange(256)
    return data[: chance.randrange(len(data))] if chance.random() < 0.3 else data


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_no_damage_to_a_record_ends_in_a_traceback(tmp_path):
    run = bad_night(tmp_path).end()
    names = (_runs.RECORD, _runs.SNAPSHOT)
    sources = [run.path, steady(tmp_path, cores=4).end().path, *sorted(SAMPLES.iterdir())]
    texts = [[(source / name).read_text() for name in names] for source in sources]
    for seed in range(DAMAGED_RECORDS):
        for name, text in zip(names, texts[seed // 3 % 4], strict=True):
            (run.path / name).write_bytes(damaged(text, random.Random(seed)))
        output = tmp_path / f"report.{('html', 'csv', 'json')[seed % 3]}"
        for arguments in (["report", "-o", output], ["status"], ["logs", "--list"]):
            result = command(*arguments, run.path)
            assert result.exit_code == 0 or "Upgrade" in result.stderr, (seed, result.exc_info)


def test_the_manual_documents_every_line_and_field():
    manual = (Path(__file__).parents[3] / "docs" / "stored-formats.md").read_text()
    manual = manual.partition("\n## Run record")[2].partition("\n## ")[0]
    for kind, shape in schema.LINES.items():
        [row] = re.findall(rf"^\| `{kind}` \|.*", manual, re.MULTILINE)
        assert [name for name in shape.__annotations__ if f"`{name}`" not in row] == []


def test_a_record_with_pools_keeps_opening():
    report = RunReport(Run(SAMPLES / "format-1-pools"))
    pools = report.history.pools
    assert {name: [call.done for call in pools[name].calls.values()] for name in pools} == {
        "": [6],
        "gpu": [6, 2],
    }
    assert sum(usage.booked for usage in report.usage.pools.values()) == pytest.approx(
        report.usage.booked
    )
    assert report.advice.changes["pools"] == {"gpu": {"memory": "256MiB", "walltime": "5min"}}
    assert "Pool gpu" in report.page()
    assert report.history.run_status.pools["gpu"].done == 8


@pytest.mark.parametrize(
    ("kind", "event", "own"),
    [
        (schema.JobLine, ev.JobChanged, "t"),
        (schema.WorkerStartLine, ev.WorkerStarted, "t"),
        (schema.WorkerReadyLine, ev.WorkerReady, "t"),
        (schema.WorkerEndLine, ev.WorkerEnded, "t resident cpu"),
        (schema.FailureRow, ev.ItemFailed, "end"),
        (schema.FailureState, ev.ItemFailed, "name"),
        (schema.ItemState, ev.SlowItem, "name unusual"),
        (schema.CallState, ev.CallStarted, "done restored failed seconds rate left outcome"),
    ],
)
def test_renaming_an_events_field_cannot_leave_a_stored_one_empty(kind, event, own):
    assert set(kind.__struct_fields__) - set(event.__dataclass_fields__) == set(own.split())

import logging
import os
import re
import signal
import sys
import threading
import warnings

import pytest
import scripts
from waiting import until

import daskrig
from daskrig._forwarding.capture import BURST_LINES, LONGEST_LINE


def unlabelled(text):
    return [re.fullmatch(r"\[j[\d.-]+\] (.*)", line)[1] for line in text.splitlines()]


def test_prints_arrive_labelled_and_whole_before_the_call_returns(cluster, capsys):
    def talk(x):
        print("item", x, "é")
        print("10%\r100%", file=sys.stderr)
        thread = threading.Thread(target=print, args=["from a thread"])
        thread.start()
        thread.join()
        print("x" * 2 * LONGEST_LINE, end="")

    cluster.map(talk, [1])
    out, err = capsys.readouterr()
    assert unlabelled(out) == ["item 1 é", "from a thread", "x" * LONGEST_LINE + " [...]"]
    assert unlabelled(err) == ["100%"]


def test_records_reach_the_drivers_handlers_at_its_levels_as_they_change(cluster, caplog, capsys):
    def talk(tag):
        logging.basicConfig()
        for name in ("survey.quiet.part", "survey.loud"):
            for level in (logging.DEBUG, logging.INFO, logging.ERROR):
                logging.getLogger(name).log(level, "%s", tag, extra={"lock": threading.Lock()})

    def heard():
        found = [(r.name, r.levelname, *unlabelled(r.getMessage())) for r in caplog.records]
        caplog.clear()
        return found

    cluster.map(talk, ["a"])
    assert heard() == [("survey.quiet.part", "ERROR", "a"), ("survey.loud", "ERROR", "a")]
    caplog.set_level(logging.CRITICAL, "survey.quiet")
    caplog.set_level(logging.INFO, "survey")
    cluster.client.submit(talk, "100%").result()
    until(lambda: len(caplog.records) == 2)
    assert heard() == [("survey.loud", "INFO", "100%"), ("survey.loud", "ERROR", "100%")]
    assert capsys.readouterr() == ("", "")


def test_a_logged_exception_keeps_its_traceback(cluster, caplog):
    def talk(x):
        try:
            1 / x
        except ZeroDivisionError:
            logging.getLogger("survey").exception("failed")

    (outcome,) = cluster.stream(talk, [0])
    (record,) = caplog.records
    assert (record.worker, record.funcName) == (outcome.worker, "talk")
    assert "ZeroDivisionError" in caplog.text


def test_warnings_keep_their_class_and_obey_the_drivers_filters(cluster):
    def talk(text):
        class OnlyHere(RuntimeWarning):
            pass

        warnings.warn(text, OnlyHere, stacklevel=1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("ignore", "boring")
        cluster.map(talk, ["boring", *["overflow"] * 20])
    (warning,) = [each for each in caught if each.filename == __file__]
    assert (warning.category, str(warning.message)[:11]) == (RuntimeWarning, "overflow [j")


@pytest.mark.slow
def test_a_flood_is_cut_short_but_all_of_it_survives_in_the_workers_log(capsys, caplog):
    def flood(lines):
        for number in range(lines):
            print(number)
        logging.getLogger("survey").info("chatter")
        logging.getLogger("survey").warning("still heard")
        return os.getpid()

    with daskrig.Cluster(workers=1, progress=False, log_level="info") as cluster:
        (outcome,) = cluster.stream(flood, [3 * BURST_LINES])
        os.kill(outcome.value, signal.SIGKILL)
    out, err = capsys.readouterr()
    assert BURST_LINES <= len(out.splitlines()) < 2 * BURST_LINES
    assert (err + caplog.text).count("too much output") == 1
    assert "still heard" in caplog.text
    log = (cluster.run_dir / "workers" / f"{outcome.worker}.log").read_text()
    assert f"\n{3 * BURST_LINES - 1}\n" in log
    assert "survey INFO chatter" in log


@pytest.mark.slow
def test_a_short_script_shows_all_of_its_own_output_and_none_of_dasks(tmp_path):
    source = """
        import logging, daskrig
        cluster = daskrig.Cluster(workers=2, log_level="info", setup=[lambda: print("set up")])
        cluster.map(print, range(300))
        cluster.submit(logging.getLogger("survey").info, "last").result()
    """
    out, err = scripts.run(tmp_path, source)
    assert sorted(unlabelled(out)) == sorted([*map(str, range(300)), "set up", "set up"])
    assert unlabelled(err) == ["last"]


@pytest.mark.slow
def test_an_attached_worker_logs_at_the_drivers_level_and_into_the_run_folder(foreign, caplog):
    with foreign.attach() as cluster:
        caplog.set_level(logging.DEBUG, "survey")
        cluster.map(lambda text: logging.getLogger("survey").debug(text), ["detail"])
        assert caplog.messages == ["[first] detail"]
    assert "survey DEBUG detail" in (cluster.run_dir / "workers" / "first.log").read_text()


@pytest.mark.slow
def test_in_a_notebook_output_goes_to_the_cell_that_is_running():
    from jupyter_client.manager import run_kernel

    def cell(code):
        shown = []
        hook = lambda message: shown.append(message["content"].get("text", ""))  # noqa: E731
        reply = kernel.execute_interactive(code, output_hook=hook, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(shown)

    with run_kernel(startup_timeout=120) as kernel:
        cell("import daskrig; cluster = daskrig.Cluster(workers=1, progress=False)")
        for text in ("one", "two"):
            assert unlabelled(cell(f"_ = cluster.map(print, [{text!r}])")) == [text]
        cell("cluster.close()")

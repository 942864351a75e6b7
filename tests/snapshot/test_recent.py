"""An account is used again when, and only when, a fresh one would be the same."""

import pytest
from projects import run_project

SCRIPT = """
    import lib, random
    from daskrig._snapshot import snapshot
    from daskrig._snapshot.context import CallContext
    from unittest import mock
    @dataclasses.dataclass
    class Options: dt: float = 1
    context, options, TABLE, OTHER = CallContext(), Options(), np.zeros(3), {held}
    def is_taken_in_full():
        with mock.patch.object(snapshot, "Account", wraps=snapshot.Account) as take:
            snapshot.Snapshot(lambda x: (lib.f(x), options.dt, np.sum(TABLE), OTHER), context).release()
        return take.called
    found = []
    for change in "pass", "pass", "TABLE[0] = 1", "lib.K.append(1)", "options.dt = 2":
        exec(change)
        found.append([is_taken_in_full() for _ in range(5)])
    # lib.py
    import threading
    K, LOCK = [], threading.Lock()
    def f(x): return K, LOCK
"""


def test_an_account_is_used_again_until_something_changes(tmp_path):
    _, unchanged, *changed = run_project(tmp_path, SCRIPT.format(held=None))["found"]
    assert not any(unchanged)
    assert [(each[0], each[-1]) for each in changed] == [(True, False)] * 3


@pytest.mark.parametrize("held", ["random.Random()", "np.memmap('a', mode='w+', shape=1)"])
def test_what_is_more_than_its_pickle_is_taken_each_time(tmp_path, held):
    assert all(map(all, run_project(tmp_path, SCRIPT.format(held=held))["found"]))

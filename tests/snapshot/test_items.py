"""However items and results are packed, each arrives with its own value, or fails alone."""

import collections
import copy
import dataclasses
import fractions
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from projects import run_project

import daskrig
from daskrig._snapshot.columns import Columns
from daskrig._snapshot.context import CallContext
from daskrig._snapshot.items import PLAIN_RESULTS, ResultPacker, loader, result_loader
from daskrig._snapshot.snapshot import Snapshot

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True)
class Plain:
    a: object


@dataclasses.dataclass(slots=True)
class Slotted:
    a: object


@dataclasses.dataclass
class Reloaded:
    a: object

    def __setstate__(self, state):
        self.a = ("loaded", state["a"])


atoms = st.one_of(st.none(), st.integers(), st.text(max_size=3), st.binary(max_size=3))
immutables = st.recursive(atoms, lambda inner: st.tuples(inner, inner), max_leaves=4)
arrays = st.builds(np.full, st.integers(0, 3), st.just(1), st.sampled_from(["f8", "i2", "U3", "O"]))


def containers(inner):
    return [
        st.lists(inner, max_size=3),
        st.dictionaries(immutables, inner, max_size=3),
        st.dictionaries(st.sampled_from(["a", ""]), inner, min_size=2),
        st.lists(inner, min_size=2, max_size=2),
        st.builds(Pair, inner, inner),
        *(st.builds(cls, inner) for cls in (Plain, Slotted, Reloaded)),
    ]


values = st.recursive(
    atoms | arrays | st.fractions(max_denominator=3),
    lambda inner: st.one_of(containers(inner)),
    max_leaves=4,
)
alike = st.sampled_from([immutables, *containers(atoms), *containers(immutables), values])


def empty(value):
    getattr(getattr(value, "__dict__", value), "clear", tuple)()


def described(value):
    return repr(value), type(value).__name__


@settings(max_examples=60)
@given(st.lists(values, max_size=8))
def test_results_come_back_as_plain_pickle_would_bring_them(results):
    packer = ResultPacker(is_stored=False)
    packed = [packer.pack([each, each]) for each in results * 2]
    for each, (first, second) in zip(results * 2, map(loader(packer.table), packed), strict=True):
        assert described(first) == described(pickle.loads(pickle.dumps(each, 5)))
        assert first is second or type(each) is int


@settings(max_examples=100)
@given(alike.flatmap(lambda kind: st.lists(kind, min_size=1, max_size=4)))
def test_a_result_keeps_the_value_that_it_had_when_it_was_returned(results):
    packer = ResultPacker(is_stored=False)
    expected = [described(pickle.loads(pickle.dumps(each, 5))) for each in results * 3]
    packed = [each if each is None else packer.pack_result(each) for each in results * 3]
    for each in results:
        empty(each)
    load = result_loader(packer.table)
    arrived = pickle.loads(pickle.dumps(packed))
    found = [each if type(each) in PLAIN_RESULTS else load(each) for each in arrived]
    assert list(map(described, found)) == expected


@settings(max_examples=120)
@given(alike.flatmap(lambda kind: st.lists(kind, min_size=1, max_size=5)))
def test_columns_give_what_a_pickle_of_each_item_would(items):
    items = [*copy.deepcopy(items), *items, *items]
    expected = [described(pickle.loads(pickle.dumps(each, 5))) for each in items]
    if columns := Columns.of([items], pickle.dumps):
        for each in items:
            empty(each)
        sent = pickle.loads(pickle.dumps(columns.to_send(range(len(items)))))
        found = [each for (each,) in sent]
        assert list(map(described, found)) == expected
        assert not columns.records or len(set(map(id, found))) == len(found)


@settings(max_examples=150)
@given(
    hnp.arrays(
        hnp.scalar_dtypes() | st.just(np.dtype(">g")), hnp.array_shapes(min_dims=0, min_side=0)
    ),
    st.sampled_from([np.asarray, np.asfortranarray, np.transpose, np.flip, np.ma.array]),
    st.booleans(),
)
def test_an_array_arrives_as_plain_pickle_would_bring_it(array, arrange, is_writable):
    array = arrange(array)
    if isinstance(array, np.ndarray):
        array.flags.writeable = is_writable
    expected = pickle.loads(pickle.dumps(array, 5))
    results = ResultPacker(is_stored=False)
    snapshot = Snapshot(abs, CallContext())
    for pack, table in ((results.pack, results.table), (snapshot.packer(), snapshot.table)):
        for packed in [pack((array,)), pack((array,))]:
            (found,) = loader(table)(packed)
            assert (type(found), found.dtype) == (type(expected), expected.dtype)
            assert (found.shape, found.tobytes()) == (expected.shape, expected.tobytes())
            for flag in ("writeable", "c_contiguous", "f_contiguous", "aligned"):
                assert getattr(found.flags, flag) == getattr(expected.flags, flag)


@given(
    st.lists(st.text(st.characters() | st.sampled_from("'\"\\{}\ud800")), min_size=1, unique=True)
)
def test_any_text_may_name_a_field(names):
    items = [dict.fromkeys(names, number) for number in range(3)]
    items.append(pickle.loads(pickle.dumps(items[0])))  # equal names, but other objects
    if columns := Columns.of([items], pickle.dumps):
        assert [each for (each,) in columns.to_send(range(4))] == items
    assert bool(columns) == (len(names) <= 32)


def test_a_type_that_can_be_changed_is_not_shared_between_results():
    packer = ResultPacker(is_stored=False)
    array = np.zeros(1, [("a", int)])
    packed = [packer.pack(array), packer.pack(array)]
    array.dtype.names = ("b",)
    packed.append(packer.pack(array))
    assert [each.dtype.names for each in map(loader(packer.table), packed)] == [
        ("a",),
        ("a",),
        ("b",),
    ]


def test_stored_results_need_no_table():
    packer = ResultPacker(is_stored=True)
    results = ["text", fractions.Fraction(1, 2), fractions.Fraction(1, 3)]
    assert [pickle.loads(packer.pack_result(each)) for each in results] == results


CASES = {
    "items share an object": """
        @dataclasses.dataclass
        class Box: n: object
        def bump(item):
            fields = getattr(item, "__dict__", item)
            fields["n"] += type(fields["n"])([1]) if type(fields["n"]) is list else 1
            return fields["n"]
        for item, once in ({"n": 0}, 1), (Box(0), 1), ({"n": []}, [1]), (Box([]), [1]):
            assert c.map(bump, [item] * 300) == [once] * 300
        same = [{"n": 0}] * 50
        assert all(c.map(lambda a, b: a is b, same, same))
    """,
    "the input and the function reuse a buffer": """
        def reused():
            buffer = np.zeros(2)
            for buffer[0] in range(300): yield buffer
        out = {}
        def fn(x):
            out["x"] = x
            return out
        @dataclasses.dataclass
        class Row: n: int
        row, flat = Row(0), {}
        def fills(n): return flat.update(n=n) or setattr(row, "n", n) or (flat if n % 2 else row)
        assert c.map(fills, range(300)) == [{"n": n} if n % 2 else Row(n) for n in range(300)]
        assert [each["x"][0] for each in c.map(fn, reused())] == list(range(300))
    """,
    "some items and results can't be pickled or loaded": """
        import lib
        class Own: pass
        def fn(x):
            return threading.Lock() if x == 7 else [lib.Broken()] if x == 9 else Own()
        items = [*range(300), *[Own(), Own(), [lib.Broken()], [threading.Lock()]] * 50]
        failed = [isinstance(each, daskrig.TaskError) for each in c.map(fn, items, errors="return")]
        assert failed == [x in (7, 9) or type(x) is list for x in items]
        # lib.py
        class Broken:
            def __reduce__(self): return int, ("x",)
    """,
    "a failure names the script's own item": """
        items = [{"n": n} for n in range(50)]
        errors = c.map(lambda item: item.pop("n") / 0, items, errors="return", retries=1)
        assert all(error.item[0] is item for error, item in zip(errors, items))
        assert all("ZeroDivisionError" in str(error) for error in errors)
    """,
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("target", ["local", "debug"])
def test_each_item_has_its_own_value_when(cluster, tmp_path, target, case):
    if target == "local":
        run_project(tmp_path, CASES[case], c=cluster)
    else:
        with daskrig.Cluster("debug", progress=False) as debug:
            run_project(tmp_path, CASES[case], c=debug)


def test_only_the_items_of_a_class_that_workers_cannot_import_fail(cluster, tmp_path):
    script = """
        sys.path.append("site-packages")
        os.environ["DRIVER"] = str(os.getpid())
        import fractions, unportable
        for items in [unportable.Kind(), fractions.Fraction(1)] * 100, [unportable.Kind()] * 100:
            found = c.map(bool, items, errors="return")
            assert [x is True for x in found] == [type(x) is not unportable.Kind for x in items]
    """
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/unportable.py").write_text(
        "import os\nclass Kind: pass\nassert os.environ['DRIVER'] == str(os.getpid())"
    )
    run_project(tmp_path, script, c=cluster)

"""Items are known by content."""

import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import itertools
import pickle
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from daskrig import ConfigError
from daskrig._checkpoint import Keys, digest


@dataclasses.dataclass
class Point:
    x: object

    @functools.cached_property
    def double(self):
        return self.x * 2


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    x: object


class Node:
    def __init__(self, name):
        self.name = name


class Bag(set):
    pass


def constant(n):
    return lambda: n


Pair = collections.namedtuple("Pair", "a b")
Colour = enum.IntEnum("Colour", "RED GREEN")

few = settings(max_examples=40)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


def test_values_that_a_function_could_tell_apart_differ():
    frame = pd.DataFrame({"a": [1, 2]})
    distinct = [
        *(1, 1.0, True, "1", b"1", 1j, None, 0, 0.0, -0.0, False, "", b"", 10**5000, "\udc80"),
        *((1,), [1], {1}, {1: 1}, {1: 2}, {2: 1}, ((1,), 2), ((1, 2),), (1, (2,)), (), [], {}),
        *(("ab", "c"), ("a", "bc"), "x" * 999 + "a", "x" * 999 + "b", bytearray(b"1")),
        *(Path("1"), Path("/1"), decimal.Decimal(1), fractions.Fraction(1), range(1), slice(1)),
        *(Point(1), Point(1.0), Slotted(1), Slotted(2), Node(1), Pair(1, 2), (1, 2), Bag({1})),
        *(Colour.RED, Colour.GREEN, Point, Slotted, np.sin, np.cos, np.mean, len, "a".upper),
        *(lambda: 1, lambda: 2, constant(1), constant(2)),
        *(functools.partial(pow, 1), functools.partial(pow, 2)),
        *(collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1)),
        *(collections.deque([1]), collections.deque([2]), collections.Counter("a")),
        *(datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1), datetime.timedelta(1)),
        datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
        *(np.int64(1), np.float32(1), np.array(1), np.array([1]), np.array([[1]]), np.ones(1)),
        *(np.zeros((2, 3)), np.zeros((3, 2)), np.zeros((2, 3), int), np.zeros((0, 3))),
        *(np.array(["a"]), np.array([b"a"]), np.array(["a"], object), np.array([1], "M8[s]")),
        *(np.array([1], "M8[D]"), np.ones(1, "g"), np.ones(1, "g") * 2, np.dtype("f4")),
        *(np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[1, 0]), np.ma.masked),
        *(np.ones(1, [("a", "i4")]), np.ones(1, [("b", "i4")]), np.ones(1, [("a", "i4")])[0]),
        *(np.random.default_rng(1), np.random.default_rng(2), *np.random.SeedSequence(1).spawn(2)),
        *(frame, frame + 1, frame * 1.0, frame.rename(columns={"a": "b"}), frame.set_axis([3, 4])),
        *(frame.a, frame.a.astype("Int64"), frame.a.astype("category"), frame.a.astype(str)),
        *(pd.Timestamp("2020"), pd.Timestamp("2020", tz="UTC"), pd.NaT, pd.NA, pd.Period("2020")),
        *(pd.Period("2020-01"), pd.Timedelta(1), pd.Timedelta(2), pd.Interval(0, 1)),
        *(pd.date_range("2020", periods=2), pd.date_range("2020", periods=2, tz="UTC")),
        *(pd.MultiIndex.from_tuples([(1, 2)]), pd.MultiIndex.from_tuples([(1, 3)])),
    ]
    for (a, one), (b, other) in itertools.combinations([(v, digest(v)) for v in distinct], 2):
        assert one != other, (a, b)
    assert digest({1: 2}.keys()) != digest({1: 2}.values()) == digest({3: 2}.values())
    assert [digest(copy.deepcopy(v)) for v in distinct] == [digest(v) for v in distinct]


@few
@given(values, values)
def test_a_digest_follows_content_and_nothing_else(one, other):
    assert digest(one) == digest(pickle.loads(pickle.dumps(one)))
    assert digest([one, one]) == digest([one, copy.deepcopy(one)])
    if repr(one) != repr(other) and one != other:
        assert digest(one) != digest(other)


@few
@given(st.lists(st.integers() | st.text() | st.tuples(st.integers()), unique=True), st.data())
def test_sets_and_dicts_are_the_same_in_any_order(members, data):
    shuffled = data.draw(st.permutations(members))
    for build in (set, Bag, dict.fromkeys, collections.Counter, lambda m: Point(frozenset(m))):
        assert digest(build(members)) == digest(build(shuffled))


@few
@given(hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(max_side=3)))
def test_arrays_are_the_same_in_any_layout(array):
    swapped = array.astype(array.dtype.newbyteorder())
    strided = np.repeat(array, 2, axis=0)[::2]
    assert len({digest(a) for a in (array, np.asfortranarray(array), swapped, strided)}) == 1


def test_large_arrays_are_the_same_in_any_layout_and_differ_in_one_element():
    array = np.arange(1_200_000, dtype="f4").reshape(1000, -1)
    before = digest(array)
    assert digest(np.asfortranarray(array)) == before
    array[777, 777] = 0
    assert digest(array) != before


def test_what_an_object_caches_or_pads_is_not_content():
    used = Point(2)
    assert used.double == 4
    assert digest(used) == digest(Point(2))
    padded = np.dtype([("a", "u1"), ("b", "f8")], align=True)
    dirty = np.full(16, 255, "u1").view(padded)
    dirty["a"], dirty["b"] = 0, 0
    assert digest(dirty) == digest(np.zeros(1, padded))
    assert digest(np.array([np.nan])) == digest(-np.array([np.nan]))
    assert digest(np.array(["a", "long"])[:1]) == digest(np.array(["a"]))
    grown = pd.DataFrame({"a": [1.0]})
    grown["b"] = 2.0
    assert digest(grown) == digest(pd.DataFrame([[1.0, 2.0]], [0], ["a", "b"]))


def test_xarray_objects_are_the_same_in_memory_and_on_disk(tmp_path):
    xr = pytest.importorskip("xarray")
    data = xr.Dataset({"t": ("x", [1.0, 2.0])}, {"x": [10, 20]})
    data.to_netcdf(tmp_path / "data.nc")
    with xr.open_dataset(tmp_path / "data.nc") as lazy:
        assert digest(lazy.t.isel(x=0)) == digest(data.t.isel(x=0)) != digest(data.t.isel(x=1))
        assert digest(lazy) == digest(data) != digest(data + 1)


def test_cycles_and_much_sharing_take_little_work():
    def clique(last):
        nodes = [Node(name) for name in [*range(30), last]]
        for node in nodes:
            node.neighbours = list(nodes)
        return nodes[0]

    assert digest(clique("a")) == digest(clique("a")) != digest(clique("b"))
    shared = [1]
    for _ in range(100):
        shared = [shared, shared]
    assert digest(shared) != digest(shared[0])


@few
@given(st.lists(st.integers(0, 5)), st.lists(st.integers(0, 5)), st.data())
def test_equal_items_stay_distinct_as_the_list_grows_and_is_reordered(items, more, data):
    def names(items):
        keys = Keys(None)
        return {keys((item,)): item for item in items}

    before, after = names(items), names(data.draw(st.permutations(items + more)))
    assert len(before) == len(items)
    assert before.items() <= after.items()


def test_arguments_are_not_run_together():
    arguments = [(1, 2), ((1, 2),), (12,), ("1", "2"), ("12",), (1, [2]), ()]
    assert len({Keys(None)(args) for args in arguments}) == len(arguments)


def deep():
    return functools.reduce(lambda inner, _: [inner], range(5000), [])


@pytest.mark.parametrize(
    "make", [threading.Lock, object, lambda: (n for n in ()), lambda: Point(threading.Lock()), deep]
)
def test_an_item_with_no_content_asks_for_a_key(make):
    keys = Keys(None)
    keys((0, 0))
    with pytest.raises(ConfigError, match=r"(?s)can't name item 1 .*`key=`"):
        keys((1, make()))
    assert Keys(lambda n, _: n)((1, make())) == Keys(lambda n, _: n)((1, make()))

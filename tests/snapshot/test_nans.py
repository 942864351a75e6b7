"""`nans.dumps` against plain pickle: the same values, and the two named NaNs are themselves."""

import math
import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from daskrig._snapshot.items import ResultPacker, result_loader
from daskrig._system import nans

LEAVES = st.one_of(
    st.sampled_from([np.nan, math.nan, float("nan"), -math.nan, pickle.dumps(math.nan)]),
    st.floats(),
    st.integers(),
    st.sampled_from([2**15, 2**16, 2**17]).map(bytes),  # These end one of pickle's frames.
)


def described(value):
    if type(value) is list:
        return list(map(described, value))
    return value if type(value) is bytes else (repr(value), value is np.nan, value is math.nan)


@given(st.lists(st.lists(st.recursive(LEAVES, st.lists, max_leaves=8)), max_size=4))
def test_values_come_back_with_their_nans(values):
    assert described(pickle.loads(nans.dumps(values))) == described(values)
    packer = ResultPacker(is_stored=False)
    packed = list(map(packer.pack_result, values))
    assert described(list(map(result_loader(packer.table), packed))) == described(values)

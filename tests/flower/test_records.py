"""The fast array codec against Flower's own."""

import numpy as np
from flwr.app import Array
from hypothesis import given
from hypothesis.extra import numpy as np_strategies

from flwr_faaa.flower.records import decode, to_record

DTYPES = np_strategies.floating_dtypes() | np_strategies.integer_dtypes()


@given(np_strategies.arrays(DTYPES, np_strategies.array_shapes(min_dims=0, min_side=0)))
def test_arrays_round_trip_through_flowers_codec(array):
    assert to_record({"a": array})["a"] == Array(array)
    np.testing.assert_array_equal(to_record({"a": array.T})["a"].numpy(), array.T, strict=True)
    np.testing.assert_array_equal(decode(Array(array.T).data), array.T, strict=True)

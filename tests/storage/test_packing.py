import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from robofeed.storage.packing import hashed, packed, unpacked


@given(arrays(st.sampled_from([np.int64, np.float64]), st.sampled_from([0, 1, 32, 33, 100])))
def test_numbers_come_back_from_json_as_they_were(numbers):
    found = unpacked(json.loads(json.dumps(packed(numbers))))
    np.testing.assert_array_equal(found, numbers, strict=True)


def test_a_hash_tells_where_one_column_ends():
    one, two = np.arange(1), np.arange(2)
    names = [hashed(["a", "b"]), hashed(["ab"]), hashed(one, two), hashed(np.r_[0, 0], two[1:])]
    assert len(set(names)) == 4

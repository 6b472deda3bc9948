"""Every stage treats any mapping as it treats a dict."""

from collections import ChainMap, UserDict
from collections.abc import Mapping
from types import MappingProxyType

import numpy as np
import pytest

import plait
from plait import data
from tests.models import assert_agree, model, noise


class Record(Mapping):
    """No more than the protocol, and its keys come as a list."""

    def __init__(self, entries):
        self._entries = lambda: entries

    def __getitem__(self, key):
        return self._entries()[key]

    def __iter__(self):
        return iter(self._entries())

    def __len__(self):
        return len(self._entries())

    def keys(self):
        return list(self)


pytestmark = pytest.mark.parametrize("kind", [UserDict, MappingProxyType, ChainMap, Record])


def listed(element):
    if type(element) is dict:
        return {key: listed(value) for key, value in element.items()}
    return tuple(map(listed, element)) if type(element) is tuple else element.tolist()


def test_batch_at_any_depth_and_beside_dicts(kind):
    rows = [(kind({"a": 1, "b": kind({"c": "x"})}), 5), ({"b": {"c": "y"}, "a": 2}, 6)]
    (batch,) = data.from_items(rows).batch(2)
    assert listed(batch) == ({"a": [1, 2], "b": {"c": ["x", "y"]}}, [5, 6])
    for other in (kind({"b": 1}), 3, (1,)):
        for pair in ([kind({"a": 1}), other], [other, kind({"a": 1})]):
            with pytest.raises(plait.InputError, match="differ in structure"):
                list(data.from_items(pair).batch(2))


def test_padding(kind):
    rows = data.from_items([1, 2]).map(lambda n: kind({"ids": [7] * n, "mask": [1] * n}))
    fill = kind({"ids": -1})
    expected = {"ids": [[7, -1], [7, 7]], "mask": [[1, 0], [1, 1]]}
    assert [*map(listed, rows.padded_batch(2, pad_value=fill))] == [expected]
    assert [*map(listed, rows.bucket_by_length(len, [9], 2, pad_value=fill))] == [expected]


def test_unbatch(kind):
    batch = kind({"ids": np.array([[1], [2]]), "more": kind({"n": np.array([3, 4])})})
    assert [*map(listed, data.from_items([batch]).unbatch())] == [
        {"ids": [1], "more": {"n": 3}},
        {"ids": [2], "more": {"n": 4}},
    ]


def test_it_is_one_element_and_not_a_list_of_its_keys(kind):
    with pytest.raises(plait.InputError, match="expected a dataset or a list"):
        list(data.from_items([0]).flat_map(lambda _: kind({"a": 1})))


def test_its_values_are_measured(kind):
    element = kind({"a": kind({"b": kind({"c": np.zeros(5000, np.uint8)})})})
    with iter(data.from_items([element])) as iterator:
        next(iterator)
        assert iterator.stats().stages[0].element_bytes == 5000


def test_a_checkpoint_tells_sources_by_their_entries(kind):
    def source(*values):
        return iter(data.from_items([kind({"a": value}) for value in values]))

    state = source(1, 2).state_dict()
    source(1, 2).load_state_dict(state)
    with pytest.raises(plait.InputError, match="another pipeline"):
        source(1, 3).load_state_dict(state)


def test_infer(kind):
    loaded, x = plait.load(model("y = Exp(x)", x="float32[n,2]")), noise(3, 2)
    rows = data.from_items(range(3)).map(lambda i: kind({"x": x[i], "id": i}))
    (batched,) = rows.batch(3).infer(loaded)
    (whole,) = data.from_items([kind({"x": x, "id": np.arange(3)})]).infer(loaded)
    for result in batched, whole:
        assert result["id"].tolist() == [0, 1, 2]
        assert_agree([result["y"]], [np.exp(x)])

"""The options of `plait.load`."""

import pytest

import plait
from plait.support import options
from tests.models import model

MODEL = model("y = Abs(x)", x="float32[n]")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("backends", value) for value in ([], None, [["cpu"]], b"cpu")),
        *(("threads", value) for value in (0, -1, 1.5, "2", True, 10**6)),
        ("strict", "false"),
        ("precision", "int2"),
        ("signature", 0),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(plait.InputError, match=name):
        plait.load(MODEL, **{name: value})


def test_an_unknown_backend():
    with pytest.raises(plait.BackendError, match="no backend 'tpu'"):
        plait.load(MODEL, backends=["reference", "tpu"])


def test_the_precision_is_part_of_the_caches_key():
    keys = [options.Options(precision=each).compiled_in for each in options.PRECISIONS]
    assert len(set(map(repr, keys))) == len(keys) > 1

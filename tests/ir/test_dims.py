"""The dimension algebra, against integers."""

import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from plait.ir import Needs, Sizes, dims
from plait.support.errors import ModelError

n, m, k = map(dims.symbol, "nmk")
SYMBOLIC = {min: dims.minimum, max: dims.maximum}
FUNCTIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]

trees = st.recursive(
    st.sampled_from("nmk") | st.integers(-6, 9),
    lambda inner: st.tuples(st.sampled_from(FUNCTIONS), inner, inner),
    max_leaves=8,
)
bindings = st.fixed_dictionaries(dict.fromkeys("nmk", st.integers(0, 3) | st.integers(0, 600)))
many = settings(max_examples=400)


def both(tree, values):
    """A tree as a dimension, and as the integer that it stands for."""
    if not isinstance(tree, tuple):
        return (dims.symbol(tree), values[tree]) if tree in values else (tree, tree)
    function, (a, x), (b, y) = tree[0], both(tree[1], values), both(tree[2], values)
    assume(y != 0 or function not in (operator.floordiv, operator.mod))
    return SYMBOLIC.get(function, function)(a, b), function(x, y)


@many
@given(trees, bindings)
def test_a_dimension_evaluates_as_integers_do(tree, values):
    dim, number = both(tree, values)
    assert Sizes(values)(dim) == number


@many
@given(trees, trees, bindings)
def test_comparisons_are_right_or_unknown(first, second, values):
    (a, x), (b, y) = both(first, values), both(second, values)
    assert dims.equal(a, b) in (None, x == y)
    assert dims.at_most(a, b) in (None, x <= y)


@given(trees, trees, trees, bindings)
def test_equal_polynomials_have_one_form(first, second, third, values):
    a, b, c = (both(tree, values)[0] for tree in (first, second, third))
    assert a * (b + c) - a * c == b * a
    assert b == 0 or a * b // b == a


@given(st.lists(st.tuples(st.integers(-5, 5), st.integers(1, 4)), max_size=5), st.integers(0, 999))
def test_strided_layers_stay_one_division_deep(layers, size):
    dim, number = n, size
    for padding, stride in layers:
        dim, number = (dim + padding) // stride + 1, (number + padding) // stride + 1
    assert Sizes({"n": size})(dim) == number
    assert str(dim).count("floordiv") <= 1


@many
@given(
    st.lists(st.sampled_from([0, 1, 2, n, m, k, n + 1, n * m, dims.minimum(n, 2)]), max_size=4),
    st.fixed_dictionaries(dict.fromkeys("nmk", st.integers(0, 3))),
)
def test_broadcast_is_right_or_fails_a_check(operands, values):
    sizes, checks = Sizes(values), []
    wide = set(map(sizes, operands)) - {1}
    try:
        joint = Needs((), checks.append).broadcast((1,), *((dim,) for dim in operands))
    except ModelError:
        assert len(wide) > 1
        return
    assert any(check.failure(sizes) for check in checks) == (len(wide) > 1)
    assert len(wide) > 1 or sizes.shape(joint) == tuple(wide or [1])


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        (0, n * m, True),
        (n + 1, n, False),
        (n, m, None),
        (dims.minimum(n, 512), n, True),
        (n, dims.maximum(n, m), True),
        (0, (n + 1) // 2, True),
    ],
)
def test_comparisons_that_models_rely_on(a, b, verdict):
    assert dims.at_most(a, b) is verdict


def test_a_name_that_looks_like_a_formula_is_only_a_name():
    assert dims.equal(dims.symbol("n + 1"), n + 1) is None


def test_a_symbol_has_no_truth_value():
    with pytest.raises(TypeError, match="not known until a call"):
        bool(n)

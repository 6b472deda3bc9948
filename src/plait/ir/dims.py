"""Symbolic dimensions: canonical integer polynomials over sizes that are known only at a call.

A dimension is a plain `int` whenever it can be. Otherwise it is a `Poly`, whose atoms are
symbols and calls such as floor division. `==` compares the canonical forms;
`equal` and `at_most` compare the values, and answer `None` where the symbols decide.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache, reduce
from typing import TypeAlias

import xxhash


@dataclass(frozen=True, order=True)
class Atom:
    """A symbol, or a function of dimensions that is not a polynomial. Its text identifies it."""

    text: str
    name: str = field(default="", compare=False)
    function: Callable[..., int] | None = field(default=None, compare=False)
    args: tuple[Dim, ...] = field(default=(), compare=False)
    symbols: frozenset[str] = field(default=frozenset(), compare=False)
    signed: bool = field(default=False, compare=False)


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


@dataclass(frozen=True, repr=False)
class Poly:
    """A sum of monomials with their coefficients, highest degree first."""

    terms: Terms

    @cached_property
    def text(self) -> str:
        """It identifies the polynomial, and compares faster than the terms."""
        return repr(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Poly):
            return NotImplemented
        return self if other == 0 else _add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Poly):
            return NotImplemented
        return self if other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other) if isinstance(other, int | Poly) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __bool__(self) -> bool:
        raise TypeError(f"whether {self} is zero is not known until a call")

    def __repr__(self) -> str:
        def term(monomial: Monomial, coefficient: int) -> str:
            factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
            sign = " - " if coefficient < 0 else " + "
            return sign + "*".join(factors + [atom.text for atom in monomial])

        text = "".join(term(*pair) for pair in self.terms)
        return text[3:] if text.startswith(" + ") else "-" + text[3:]


Dim: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str) -> Poly:
    # Quoting keeps a dimension that a file names "n + 1" apart from the sum.
    return _poly(Atom(name if name.isidentifier() else repr(name), name, symbols=frozenset([name])))


_fresh_numbers = itertools.count(1)


def fresh(*, signed: bool = False) -> Poly:
    """A new symbol, for a number that a call finds on its way. A size is never `signed`."""
    # Facts about a symbol are remembered by its name, which a stored program's may have too.
    name = f"#{next(_fresh_numbers)}{'s' * signed}"
    return _poly(Atom(name, name, symbols=frozenset([name]), signed=signed))


def fresh_mark() -> int:
    """A number above those of all the fresh symbols so far."""
    return next(_fresh_numbers)


def skip_fresh(mark: int) -> None:
    """Keep later symbols apart from those that another process made before its `mark`."""
    while next(_fresh_numbers) < mark:
        pass


def symbol_name(dim: Dim) -> str | None:
    """The name of `dim` if it is a bare symbol."""
    atom = _sole_atom(dim)
    return atom.name if atom and atom.function is None else None


def symbols(dim: Dim) -> set[str]:
    return {name for monomial, _ in _terms(dim) for atom in monomial for name in atom.symbols}


def call(function: Callable[..., int], *args: Dim) -> Dim:
    """A pure module-level `function` of dimensions, applied as soon as they are all known."""
    if all(isinstance(arg, int) for arg in args):
        return function(*args)
    listed = ", ".join(map(str, args))
    if len(listed) > 120:
        # A layer may mention its input's size several times, so full texts grow exponentially.
        listed = "..." + xxhash.xxh3_128_hexdigest(listed.encode())
    text = f"{function.__name__.lstrip('_')}({listed})"
    names = frozenset().union(*map(symbols, args))
    return _poly(Atom(text, function=function, args=args, symbols=names))


def known(shape: Iterable[Dim]) -> tuple[int, ...]:
    """Dimensions that must be plain numbers, typed as such."""
    return tuple(operator.index(dim) for dim in shape)  # type: ignore[arg-type]


def product(dims: Iterable[Dim]) -> Dim:
    return reduce(operator.mul, dims, 1)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def round_up(a: Dim, multiple: Dim) -> Dim:
    return ceil_div(a, multiple) * multiple


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else _set_call(min, a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else _set_call(max, a, b)


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that `a` and `b` broadcast to, given that they do."""
    for this, other in ((a, b), (b, a)):
        if other in (1, this) or equal(this, 1) is False or _is_capped(other, this):
            return this
    return _set_call(_broadcast, a, b)


def equal(a: Dim, b: Dim) -> bool | None:
    if a == b:
        return True
    return False if at_most(a, b) is False or at_most(b, a) is False else None


@lru_cache(maxsize=4096)
def at_most(a: Dim, b: Dim) -> bool | None:
    if _lowest(b - a) >= 0:
        return True
    return False if _lowest(a - b) > 0 else None


def substitution(values: Mapping[str, Dim]) -> Callable[[Dim], Dim]:
    """A function that puts other dimensions in place of some symbols, and simplifies again."""
    values = {name: dim for name, dim in values.items() if symbol_name(dim) != name}
    builders: dict[object, Callable[[Dim, Dim], Dim]] = {
        min: minimum,
        max: maximum,
        _broadcast: broadcast,
        operator.floordiv: operator.floordiv,
    }

    @cache
    def of_atom(atom: Atom) -> Dim:
        if atom.symbols.isdisjoint(values):
            return _poly(atom)
        if atom.function is None:
            return values[atom.name]
        args = list(map(of_dim, atom.args))
        if atom.function is operator.floordiv and args[1] == 0:
            return _poly(atom)
        build = builders.get(atom.function)
        return reduce(build, args) if build else call(atom.function, *args)

    @cache
    def of_dim(dim: Dim) -> Dim:
        if symbols(dim).isdisjoint(values):
            return dim
        return sum(product(map(of_atom, m)) * coefficient for m, coefficient in _terms(dim))

    return of_dim


class Sizes:
    """The values of the symbols in one call. Calling it evaluates a dimension."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self.values = values
        self._known: dict[str, int] = {}

    def __call__(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        total = self._known.get(dim.text)
        if total is None:
            total = 0
            for monomial, term in dim.terms:
                for atom in monomial:
                    term *= self._atom(atom)
                total += term
            self._known[dim.text] = total
        return total

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self, shape))

    def _atom(self, atom: Atom) -> int:
        if atom.function is None:
            return self.values[atom.name]
        if atom.text not in self._known:
            self._known[atom.text] = atom.function(*map(self, atom.args))
        return self._known[atom.text]


@lru_cache(maxsize=4096)
def typical(dim: Dim) -> int:
    """A plausible magnitude, for choices that affect speed alone. A symbolic one is never zero."""
    if isinstance(dim, int):
        return abs(dim)

    def of_atom(atom: Atom) -> int:
        return max(atom.function(*map(typical, atom.args)), 1) if atom.function else 128

    return max(abs(sum(c * math.prod(map(of_atom, m)) for m, c in dim.terms)), 1)


def _broadcast(*sizes: int) -> int:
    return next((size for size in sizes if size != 1), 1)


def _terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Poly) else (((), dim),) if dim else ()


def _poly(atom: Atom) -> Poly:
    return Poly((((atom,), 1),))


def _sole_atom(dim: Dim) -> Atom | None:
    match _terms(dim):
        case (((atom,), 1),):
            return atom
    return None


@lru_cache(maxsize=4096)
def _add(a: Poly, b: Dim) -> Dim:
    return _collect(a.terms + _terms(b))


@lru_cache(maxsize=4096)
def _multiply(a: Poly, b: Dim) -> Dim:
    return _collect((tuple(sorted(m + n)), c * d) for m, c in a.terms for n, d in _terms(b))


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = sorted(((m, c) for m, c in sums.items() if c), key=lambda t: (-len(t[0]), t[0]))
    return Poly(tuple(kept)) if kept and kept[0][0] else sums.get((), 0)


def _set_call(function: Callable[..., int], *args: Dim) -> Dim:
    """Call a function for which order, nesting and repetition of the arguments do not matter."""
    flat: set[Dim] = set()
    for arg in args:
        # max(max(a, b) + c, d) is max(a + c, b + c, d): repeated crops stay one term deep.
        shift = dict(_terms(arg)).get((), 0) if function in (min, max) else 0
        atom = _sole_atom(arg - shift)
        flat.update((a + shift for a in atom.args) if atom and atom.function is function else [arg])
    if function in (min, max) and (numbers := {n for n in flat if isinstance(n, int)}):
        flat = flat - numbers | {function(numbers)}
    return call(function, *sorted(flat, key=str))


def _is_capped(capped: Dim, dim: Dim) -> bool:
    """Whether `capped` is min(dim, c) with c > 1, as when a position table is cut to length."""
    atom = _sole_atom(capped)
    if atom is None or atom.function is not min or dim not in atom.args:
        return False
    return all(arg == dim or at_most(2, arg) for arg in atom.args)


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Poly):
        quotient = _exact_quotient(a, b)
        return call(operator.floordiv, a, b) if quotient is None else quotient
    if isinstance(a, int):
        return a // b
    if b < 0:
        return -a // -b
    whole = _collect((m, c // b) for m, c in a.terms)
    rest = a - whole * b
    common = math.gcd(b, *(c for m, c in _terms(rest) if m))
    rest, b = _collect((m, c // common) for m, c in _terms(rest)), b // common
    match _terms(rest):
        # (x // c + d) // b is (x + c*d) // (c*b): strided layers stay one term deep.
        case (((Atom(function=operator.floordiv, args=(x, int(c))),), 1), *tail):
            return whole + (x + _collect(tail) * c) // (c * b)
    return whole + call(operator.floordiv, rest, b)


def _exact_quotient(a: Dim, b: Poly) -> Dim | None:
    """Polynomial long division, if it leaves no remainder."""
    divisor, scale = Counter(b.terms[0][0]), b.terms[0][1]
    quotient: Dim = 0
    while a != 0:
        monomial, coefficient = _terms(a)[0]
        if coefficient % scale or not divisor <= Counter(monomial):
            return None
        factors = tuple((Counter(monomial) - divisor).elements())
        step = _collect([(factors, coefficient // scale)])
        quotient, a = quotient + step, a - step * b
    return quotient


@lru_cache(maxsize=4096)
def _lowest(dim: Dim, depth: int = 3) -> float:
    """A lower bound. Intervals forget that min(n, 512) <= n, so `depth` atoms are also opened."""
    if isinstance(dim, int):
        return dim
    bound = _interval(dim)[0]
    for monomial, coefficient in dim.terms if depth else ():
        if len(monomial) == 1 and monomial[0].function is (min if coefficient < 0 else max):
            rest = dim - _poly(monomial[0]) * coefficient
            opened = (_lowest(rest + arg * coefficient, depth - 1) for arg in monomial[0].args)
            return max(bound, *opened)
    return bound


def _interval(dim: Dim) -> tuple[float, float]:
    lowest: float = 0
    highest: float = 0
    for monomial, coefficient in _terms(dim):
        ends: list[float] = [coefficient]
        for atom in monomial:
            ends = [a * b if a and b else 0 for a in ends for b in _atom_interval(atom)]
            ends = [min(ends), max(ends)]
        lowest, highest = lowest + min(ends), highest + max(ends)
    return lowest, highest


@lru_cache(maxsize=4096)
def _atom_interval(atom: Atom) -> tuple[float, float]:
    if atom.function is None:
        return -math.inf if atom.signed else 0, math.inf
    lows, highs = zip(*map(_interval, atom.args), strict=True)
    if atom.function in (min, max):
        return atom.function(lows), atom.function(highs)
    if atom.function is _broadcast:
        return min(lows), max(highs)
    if atom.function is operator.floordiv and min(lows) >= 0:
        return 0, highs[0] if highs[0] == math.inf else highs[0] // max(lows[1], 1)
    return -math.inf, math.inf

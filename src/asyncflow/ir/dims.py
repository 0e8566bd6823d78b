"""Symbolic sizes: integer polynomials over symbols, kept in one normal form.

Equal forms are equal sizes. Different forms may still be equal at run time, so `a == b` means
"provably equal". Every symbol stands for a size, and so is at least zero.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

# Products with more terms stay unexpanded: multiplying out `(n + 1)` per axis is exponential.
MAX_TERMS = 32
# Each `relu` doubles the cases of a proof.
MAX_CASE_SPLITS = 5

_anonymous = itertools.count()


@dataclass(frozen=True, order=True)
class Atom:
    """A factor that the polynomial can't look into. `relu(x)` is `max(x, 0)`."""

    key: str
    kind: Literal["symbol", "relu", "floordiv", "broadcast", "product"] = field(compare=False)
    args: tuple[Size, ...] = field(compare=False, default=())
    name: str | None = field(compare=False, default=None)

    def __str__(self) -> str:
        if self.kind == "symbol":
            return self.name or "?"
        return f"{self.kind}({', '.join(map(str, self.args))})"


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class Dim:
    """A size that is known only at run time. Arithmetic gives an `int` when the symbols cancel."""

    __slots__ = ("key", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.key = "+".join(f"{count}" + "".join(f"*{a.key}" for a in atoms) for atoms, count in terms)

    @property
    def atom(self) -> Atom | None:
        """The atom that this size consists of, if it is exactly one."""
        (atoms, count), *others = self.terms
        return atoms[0] if count == 1 and len(atoms) == 1 and not others else None

    @property
    def name(self) -> str | None:
        """The name, if this is a lone named symbol."""
        return self.atom.name if self.atom else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        parts = (
            "*".join([str(count)] * (count != 1 or not atoms) + [str(atom) for atom in atoms])
            for atoms, count in self.terms
        )
        return "+".join(parts).replace("+-", "-")

    def __add__(self, other: Size) -> Size:
        return _collect(self.terms + terms_of(other))

    __radd__ = __add__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Dim) and len(self.terms) * len(other.terms) > MAX_TERMS:
            return _apply("product", sorted((self, other), key=_key))
        return _collect((tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in terms_of(other))

    __rmul__ = __mul__

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self


Size: TypeAlias = int | Dim


def symbol(name: str | None = None) -> Dim:
    """The size called `name`; without one, a new size that equals no other."""
    key = f"?{next(_anonymous):012}" if name is None else repr(name)
    return Dim((((Atom(key, "symbol", name=name),), 1),))


def terms_of(size: Size) -> Terms:
    return size.terms if isinstance(size, Dim) else (((), int(size)),)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def quotient(a: Size, b: Size) -> Size:
    """`a // b`, for a caller to whom it doesn't matter what that is when `b` is zero."""
    exact = _exact_quotient(a, b) if isinstance(b, Dim) else None
    return _floordiv(a, b) if exact is None else exact


def relu(size: Size) -> Size:
    if is_nonnegative(size):
        return size
    if is_nonnegative(-size):
        return 0
    # One sign is canonical, so that `x[1:]` and `x[:-1]` have the same length.
    if terms_of(size)[0][1] < 0:
        return size + _apply("relu", [-size])
    return _apply("relu", [size])


def maximum(a: Size, b: Size) -> Size:
    return b + relu(a - b)


def minimum(a: Size, b: Size) -> Size:
    return a - relu(a - b)


def broadcast(*sizes: Size) -> Size:
    """The size that NumPy's broadcasting gives, where it succeeds."""
    parts: set[Size] = set()
    for size in sizes:
        atom = size.atom if isinstance(size, Dim) else None
        parts.update(atom.args if atom and atom.kind == "broadcast" else [size])
    parts.discard(1)
    fixed = sorted(part for part in parts if isinstance(part, int))
    if len(fixed) > 1:
        raise ValueError(f"sizes {fixed[0]} and {fixed[1]} don't broadcast")
    if fixed or len(parts) < 2:
        return fixed[0] if fixed else next(iter(parts), 1)
    return _apply("broadcast", sorted(parts, key=_key))


def is_nonnegative(size: Size, splits: int = MAX_CASE_SPLITS) -> bool:
    """Whether `size >= 0` can be proved.

    A sum of terms that can't be negative needs no proof. Otherwise one `relu` is split into its cases, or one
    quotient is replaced by a bound, and what remains is proved in turn. False means only that this gave up.
    """
    if not isinstance(size, Dim):
        return size >= 0
    if all(count > 0 and all(map(_is_nonnegative_atom, atoms)) for atoms, count in size.terms):
        return True
    for atoms, count in size.terms if splits else ():
        for index, atom in enumerate(atoms):
            others = atoms[:index] + atoms[index + 1 :]
            if atom.kind == "relu" and all(map(_is_nonnegative_atom, others)):
                without = size - _collect([(atoms, count)])
                cases = (without, without + _collect([(others, count)]) * atom.args[0])
                # A relu is the larger of its two cases, and always one of them.
                return (any if count > 0 else all)(is_nonnegative(case, splits - 1) for case in cases)
    bound = _without_a_quotient(size) if splits else None
    return bound is not None and is_nonnegative(bound, splits - 1)


def _without_a_quotient(size: Dim) -> Size | None:
    """A lower bound on a multiple of `size`, since `a - b < b * (a // b) <= a`. So `a % b >= 0`."""
    for atoms, count in size.terms:
        (atom, *others) = atoms or [None]
        if atom and atom.kind == "floordiv" and not others and isinstance(divisor := atom.args[1], int):
            least = atom.args[0] - (divisor - 1 if count > 0 else 0)
            return (size - _collect([(atoms, count)])) * divisor + least * count
    return None


def symbols_of(*sizes: Size | None) -> set[Dim]:
    found: set[Dim] = set()
    for atom in (x for size in sizes if isinstance(size, Dim) for atoms, _ in size.terms for x in atoms):
        found |= {Dim((((atom,), 1),))} if atom.kind == "symbol" else symbols_of(*atom.args)
    return found


def substitute(size: Size, bindings: Mapping[Dim, Size]) -> Size | None:
    """`size` with its symbols replaced, or None if `bindings` lacks one. Ints in give an int out.

    Raises ValueError if sizes then don't broadcast.
    """
    if not isinstance(size, Dim):
        return size
    if size in bindings:
        return bindings[size]
    total: Size = 0
    for atoms, count in size.terms:
        term: Size = count
        for atom in atoms:
            factor = bindings.get(Dim((((atom,), 1),)))
            if factor is None:
                args = [substitute(arg, bindings) for arg in atom.args]
                if not args or None in args:
                    return None
                factor = _FUNCTIONS[atom.kind](*args)
            term = term * factor
        total = total + term
    return total


def _key(size: Size) -> str:
    return size.key if isinstance(size, Dim) else str(size)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    counts: dict[Monomial, int] = {}
    for atoms, count in terms:
        counts[atoms] = counts.get(atoms, 0) + count
    kept = sorted(((atoms, n) for atoms, n in counts.items() if n), key=lambda t: (-len(t[0]), t[0]))
    return Dim(tuple(kept)) if kept and kept[0][0] else counts.get((), 0)


def _apply(kind: Literal["relu", "floordiv", "broadcast", "product"], args: Iterable[Size]) -> Dim:
    args = tuple(args)
    return Dim((((Atom(f"{kind}({','.join(map(_key, args))})", kind, args),), 1),))


def _is_nonnegative_atom(atom: Atom) -> bool:
    return atom.kind not in ("floordiv", "product") or all(is_nonnegative(arg, 2) for arg in atom.args)


def _floordiv(a: Size, b: Size) -> Size:
    if a == 0 or b == 0:
        return 0  # As NumPy's integer division by zero.
    if isinstance(b, Dim):
        # Factors cancel only if they can't be zero.
        exact = _exact_quotient(a, b) if is_nonnegative(b - 1) else None
        return _apply("floordiv", [a, b]) if exact is None else exact
    if not isinstance(a, Dim):
        return a // b
    if b < 0:
        return _floordiv(-a, -b)
    whole = _collect((atoms, count // b) for atoms, count in a.terms)
    rest = a - whole * b
    if not isinstance(rest, Dim):
        return whole
    common = math.gcd(b, *(count for _, count in rest.terms))
    rest = _collect((atoms, count // common) for atoms, count in rest.terms)
    return whole + _apply("floordiv", [rest, b // common])


def _exact_quotient(a: Size, b: Dim) -> Size | None:
    """Long division by leading terms."""
    divisor_atoms, divisor_count = b.terms[0]
    found: Size = 0
    for _ in range(MAX_TERMS):
        if a == 0:
            return found
        atoms, count = terms_of(a)[0]
        left = list(atoms)
        for atom in divisor_atoms:
            if atom not in left:
                return None
            left.remove(atom)
        if count % divisor_count:
            return None
        step = _collect([(tuple(left), count // divisor_count)])
        found, a = found + step, a - step * b
    return None


_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "relu": relu,
    "floordiv": _floordiv,
    "broadcast": broadcast,
    "product": lambda a, b: a * b,
}

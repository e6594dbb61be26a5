"""The size of a parsed formula at a fixed point. Only the Math-Verify child imports this.

Formulas that are the same have the same size. A tuple, set, interval or matrix has one size for all
its values, whatever their order. A relation is measured by where its two sides meet, so that
`2x = 4`, `x = 2` and `2` agree.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import sympy
from sympy.core.function import AppliedUndef

_DIGITS = 30
_POWER = 1.37  # With no simple power, (1, 5) and (2, 4) differ in size.


def log_magnitudes(parsed: Any) -> list[float]:
    """The logarithms of its sizes: two where relations can be read two ways, none if unknown."""
    try:
        readings = {_log_size(list(_values(parsed, solve=solve))) for solve in (True, False)}
    except Exception:  # sympy raises all sorts on what it cannot evaluate
        return []
    return sorted(readings)


def _values(parsed: Any, *, solve: bool) -> Iterator[Any]:
    """Unless `solve`, an equation stands for its right side, as `y = 2x` does for `2x`."""
    if isinstance(parsed, sympy.MatrixBase):
        yield from parsed.flat()
    elif isinstance(parsed, sympy.Expr):
        yield parsed
    elif isinstance(parsed, sympy.Eq) and not (solve and isinstance(parsed.rhs, sympy.Expr)):
        yield from _values(parsed.rhs, solve=solve)
    elif isinstance(parsed, sympy.Rel):
        yield from _roots(parsed.lhs - parsed.rhs)
    elif isinstance(parsed, sympy.And) and not solve and parsed.has(sympy.Eq):
        yield from _values(parsed._unsorted_args[-1], solve=solve)  # The end of a chain.
    else:
        for part in parsed.args:
            yield from _values(part, solve=solve)


def _roots(difference: Any) -> list[Any]:
    """The roots in the last variable, with the others fixed."""
    difference = _without_calls(difference).doit()
    unknown = max(difference.free_symbols, key=str)
    fixed = difference.xreplace({x: _point(x) for x in difference.free_symbols - {unknown}})
    numerator = sympy.together(fixed).as_numer_denom()[0]
    return list(sympy.Poly(numerator, unknown).sqf_part().nroots(n=_DIGITS, maxsteps=200))


def _log_size(values: list[Any]) -> float:
    sizes = {size.evalf(14) for size in map(_size, values) if size.is_finite}
    total = sum(size**_POWER for size in sizes)
    return float(sympy.log(total) / _POWER) if total else float("-inf")


def _size(value: Any) -> Any:
    value = _without_calls(value).doit()
    value = value.xreplace({symbol: _point(symbol) for symbol in value.free_symbols})
    # What cancels to nothing gives other noise at another precision.
    rough, fine = (abs(value.evalf(digits)) for digits in (_DIGITS, 2 * _DIGITS))
    return sympy.S.Zero if fine.is_finite and abs(rough - fine) > 1e-10 * fine else fine


def _without_calls(value: Any) -> Any:
    """An unknown function's value, such as `f(x)`, is one more variable."""
    return value.xreplace({call: sympy.Symbol(str(call)) for call in value.atoms(AppliedUndef)})


def _point(symbol: Any) -> Any:
    """A value from 1 to 2 that depends on the name alone. Math-Verify takes any `e` for Euler's."""
    name = str(symbol).lower()
    return (
        sympy.E if name == "e" else 1 + sympy.Rational(zlib.crc32(name.encode()) % 1009 + 1, 1013)
    )

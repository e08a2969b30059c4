"""Arithmetic, comparisons and logic on whole arrays, with Python's meaning."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import Self

from feedline.frame._arrays import alike

Kernel = Callable[..., pa.Array]


def operand(value: Any, beside: pa.Array) -> pa.Scalar:
    """Make a scalar of the column's own type if it fits, so that float32 stays float32."""
    scalar = pa.scalar(value)
    if alike(scalar.type, beside.type):
        with suppress(pa.ArrowInvalid):
            return scalar.cast(beside.type)
    return scalar


def _add(left: Any, right: Any) -> pa.Array:
    if pa.types.is_string(left.type):
        return pc.binary_join_element_wise(left, right, "")
    return pc.add_checked(left, right)


def _divide(left: Any, right: Any) -> pa.Array:
    if pa.types.is_integer(left.type) and pa.types.is_integer(right.type):
        left, right = (side.cast(pa.float64(), safe=False) for side in (left, right))
    return pc.divide(left, right)


def _through_numpy(ufunc: np.ufunc) -> Kernel:
    """Arrow rounds quotients towards zero; NumPy rounds them down, as Python does."""

    def kernel(left: Any, right: Any) -> pa.Array:
        missing = pc.or_(pc.is_null(left), pc.is_null(right))
        sides = [pc.if_else(missing, pa.scalar(1, side.type), side) for side in (left, right)]
        dividends, divisors = (side.to_numpy() for side in sides)
        if not divisors.all():
            raise ZeroDivisionError("The divisor of // or % holds a zero.")
        return pa.array(ufunc(dividends, divisors), mask=missing.to_numpy(zero_copy_only=False))

    return kernel


def _logical(on_booleans: Kernel, on_integers: Kernel) -> Kernel:
    def kernel(*sides: Any) -> pa.Array:
        return (on_booleans if pa.types.is_boolean(sides[0].type) else on_integers)(*sides)

    return kernel


def _method(kernel: Kernel, reflected: bool = False) -> Any:
    def method(self: "Operators", *other: Any) -> Any:
        try:
            return self._compute((lambda a, b: kernel(b, a)) if reflected else kernel, *other)
        except pa.ArrowNotImplementedError as error:
            raise TypeError(f"This operator does not take these types: {error}") from None

    return method


def _both_ways(kernel: Kernel) -> tuple[Any, Any]:
    return _method(kernel), _method(kernel, reflected=True)


class Operators:
    """Python's operators for columns and frames. Nulls propagate and integer overflow raises."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes `np.float32(2) * column` defer to us.

    def _compute(self, kernel: Kernel, *others: Any) -> Self:
        raise NotImplementedError

    def __bool__(self) -> bool:
        raise ValueError(
            f"A {type(self).__name__} has no single truth value. Combine conditions with &, | "
            "and ~, or use len(), any() or all()."
        )

    __add__, __radd__ = _both_ways(_add)
    __sub__, __rsub__ = _both_ways(pc.subtract_checked)
    __mul__, __rmul__ = _both_ways(pc.multiply_checked)
    __truediv__, __rtruediv__ = _both_ways(_divide)
    __floordiv__, __rfloordiv__ = _both_ways(_through_numpy(np.floor_divide))
    __mod__, __rmod__ = _both_ways(_through_numpy(np.remainder))
    __pow__, __rpow__ = _both_ways(pc.power_checked)
    __and__, __rand__ = _both_ways(_logical(pc.and_kleene, pc.bit_wise_and))
    __or__, __ror__ = _both_ways(_logical(pc.or_kleene, pc.bit_wise_or))
    __xor__, __rxor__ = _both_ways(_logical(pc.xor, pc.bit_wise_xor))
    __invert__ = _method(_logical(pc.invert, pc.bit_wise_not))
    __neg__ = _method(pc.negate_checked)
    __abs__ = _method(pc.abs_checked)
    __eq__ = _method(pc.equal)
    __ne__ = _method(pc.not_equal)
    __lt__ = _method(pc.less)
    __le__ = _method(pc.less_equal)
    __gt__ = _method(pc.greater)
    __ge__ = _method(pc.greater_equal)

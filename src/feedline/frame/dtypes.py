"""Types of columns. None is a valid value only where a type says `nullable=True`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import pyarrow as pa
from typing_extensions import Self

from feedline._lazy import cached_property

__all__ = [
    "Arrow",
    "Boolean",
    "DType",
    "Field",
    "Float32",
    "Float64",
    "Int8",
    "Int16",
    "Int32",
    "Int64",
    "List",
    "Map",
    "String",
    "Struct",
    "boolean",
    "float32",
    "float64",
    "int8",
    "int16",
    "int32",
    "int64",
    "string",
]


class DType:
    """Base of all column types. `arrow` is the Arrow type that stores the values."""

    nullable: bool
    arrow: pa.DataType

    def with_null(self, nullable: bool = True) -> Self:
        """Return this type with `nullable` set."""
        return replace(self, nullable=nullable)  # type: ignore[type-var]


@dataclass(frozen=True, repr=False)
class _Scalar(DType):
    nullable: bool = False
    name: ClassVar[str]

    def __init_subclass__(cls, arrow: pa.DataType) -> None:
        cls.name, cls.arrow = cls.__name__.lower(), arrow

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nullable=True)" if self.nullable else self.name


class Boolean(_Scalar, arrow=pa.bool_()):
    """True or False."""


class Int8(_Scalar, arrow=pa.int8()):
    """A signed 8-bit integer."""


class Int16(_Scalar, arrow=pa.int16()):
    """A signed 16-bit integer."""


class Int32(_Scalar, arrow=pa.int32()):
    """A signed 32-bit integer."""


class Int64(_Scalar, arrow=pa.int64()):
    """A signed 64-bit integer."""


class Float32(_Scalar, arrow=pa.float32()):
    """A single-precision float."""


class Float64(_Scalar, arrow=pa.float64()):
    """A double-precision float."""


class String(_Scalar, arrow=pa.string()):
    """Unicode text."""


@dataclass(frozen=True)
class List(DType):
    """A list of any length, with items of one type."""

    item_dtype: DType
    nullable: bool = False

    @cached_property
    def arrow(self) -> pa.DataType:
        return pa.list_(self.item_dtype.arrow)


@dataclass(frozen=True)
class Map(DType):
    """A dict with keys of one type and values of another."""

    key_dtype: DType
    item_dtype: DType
    nullable: bool = False

    @cached_property
    def arrow(self) -> pa.DataType:
        return pa.map_(self.key_dtype.arrow, self.item_dtype.arrow)


@dataclass(frozen=True)
class Field:
    """A named member of a `Struct`."""

    name: str
    dtype: DType


@dataclass(frozen=True)
class Struct(DType):
    """A record with fixed fields, and the type of a frame's rows."""

    fields: Sequence[Field]
    nullable: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", list(self.fields))

    def __hash__(self) -> int:
        return hash((*self.fields, self.nullable))

    @cached_property
    def arrow(self) -> pa.DataType:
        return pa.struct([(field.name, field.dtype.arrow) for field in self.fields])


@dataclass(frozen=True)
class Arrow(DType):
    """Any other Arrow type, such as bytes, timestamps or unsigned integers."""

    arrow: pa.DataType
    nullable: bool = False


boolean = Boolean()
int8 = Int8()
int16 = Int16()
int32 = Int32()
int64 = Int64()
float32 = Float32()
float64 = Float64()
string = String()

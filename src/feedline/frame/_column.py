"""A typed, immutable column."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

import pyarrow as pa

from feedline.frame import _arrays, _lists, _tensors
from feedline.frame import dtypes as dt
from feedline.frame._operators import Kernel, Operators, operand

Format = Literal["column", "python", "torch"]
Lookup = Callable[..., Any] | Mapping[Any, Any]


def column(data: Any = None, dtype: dt.DType | None = None, device: str = "") -> Column:
    """Make a column from Python values, an array or a tensor.

    Without `dtype`, all values decide the type: int gives int64 and float gives float32.
    """
    check_device(device)
    if isinstance(data, dt.DType):
        data, dtype = None, data
    if isinstance(data, Column):
        if dtype is None:
            return data
        data = data.to_arrow()
    if data is None and dtype is None:
        raise ValueError("An empty column needs a dtype.")
    return Column(_arrays.from_any([] if data is None else data, dtype), dtype)


def check_device(device: str) -> None:
    if device not in ("", "cpu"):
        raise ValueError(f"Frames live on the CPU, not on {device!r}. Move their tensors instead.")


class Column(Operators):
    """Values of one dtype in an Arrow array. Make one with `column`."""

    __slots__ = ("_array", "_dtype")

    def __init__(self, array: pa.Array, dtype: dt.DType | None = None) -> None:
        self._array = array
        self._dtype = dtype  # Inferred on first use: most intermediate columns never need it.

    @property
    def dtype(self) -> dt.DType:
        """The type of the values."""
        if self._dtype is None:
            self._dtype = _arrays.infer(self._array)
        return self._dtype

    @property
    def null_count(self) -> int:
        """How many values are None."""
        return int(self._array.null_count)

    @property
    def list(self) -> ListMethods:
        """Operations on each row of a column of lists."""
        if type(self._array) is not pa.ListArray:
            raise TypeError(f".list needs a column of lists, but this one holds {self.dtype}.")
        return ListMethods(self)

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.to_pylist())

    def __getitem__(self, rows: Any) -> Any:
        """Get a value by position, or a column by slice, boolean mask or list of positions."""
        if isinstance(rows, slice):
            return Column(_arrays.select(self._array, rows), self.dtype)
        if isinstance(rows, Integral):
            if not -len(self) <= int(rows) < len(self):
                raise IndexError(f"There is no row {rows} among {len(self)} rows.")
            return _arrays.to_python(self._array.slice(int(rows) % len(self), 1))[0]
        return Column(_arrays.select(self._array, column(rows).to_arrow()), self.dtype)

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, self[:6])) + (", ..." if len(self) > 6 else "")
        return f"Column([{shown}], dtype={self.dtype}, length={len(self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        # A slice would otherwise pickle all the buffers of its parent.
        return Column, (pa.concat_arrays([self._array]), self._dtype)

    def _compute(self, kernel: Kernel, *others: Any) -> Column:
        operands = [
            column(other).to_arrow()
            if isinstance(other, Column | builtins.list)
            else operand(other, self._array)
            for other in others
        ]
        return self._derive(kernel(self._array, *operands), *others)

    def _derive(self, array: pa.Array, *others: Any) -> Column:
        """Wrap a result, nullable if an input's type is, so that all frames convert alike."""
        inputs = (self, *(other for other in others if isinstance(other, Column)))
        nullable = any(source._dtype is not None and source._dtype.nullable for source in inputs)
        return Column(array, _arrays.infer(array).with_null() if nullable else None)

    def map(
        self,
        arg: Lookup,
        na_action: Literal["ignore"] | None = None,
        dtype: dt.DType | None = None,
        columns: Sequence[str] | None = None,
    ) -> Column:
        """Call a function on each value, or look each up in a dict (None if it is missing).

        With `na_action="ignore"`, None stays None without a call. The result has `dtype`, else
        the function's return annotation, else this column's type if the results fit it, else an
        inferred one. A transform with a `map_column` method runs on the whole column at once.
        """
        _refuse_columns(columns)
        return map_rows([self], arg, na_action, dtype)

    def transform(
        self,
        func: Callable[..., Any],
        dtype: dt.DType | None = None,
        format: Format = "column",
        columns: Sequence[str] | None = None,
    ) -> Column:
        """Call `func` once on the whole column, given as a column, a list or tensors."""
        _refuse_columns(columns)
        result: Column = transform_whole([self], func, dtype, format)
        return result

    def filter(self, predicate: Callable[[Any], Any] | Iterable[bool]) -> Column:
        """Keep the values for which a function, or a boolean mask, is true."""
        return self[mask_of(predicate, zip(self) if callable(predicate) else ())]  # type: ignore[no-any-return]

    def is_null(self) -> Column:
        """A boolean column that is true where this one is None."""
        return Column(self._array.is_null(), dt.boolean)

    def fill_null(self, fill_value: Any) -> Column:
        """Replace None, giving a column that is not nullable."""
        if fill_value is None:
            raise TypeError("fill_null needs a value other than None.")
        untyped = pa.types.is_null(self._array.type)
        filler = column([fill_value], None if untyped else self.dtype)
        array = self._array.cast(filler._array.type).fill_null(filler._array[0])
        return Column(array, filler.dtype.with_null(False))

    def drop_null(self) -> Column:
        """Remove None, giving a column that is not nullable."""
        return Column(self._array.drop_null(), self.dtype.with_null(False))

    def cast(self, dtype: dt.DType) -> Column:
        """Convert to another type. A value that the type cannot hold is an error."""
        return Column(_arrays.conform(_arrays.cast(self._array, dtype.arrow), dtype), dtype)

    def to_arrow(self) -> pa.Array:
        """The Arrow array, without a copy."""
        return self._array

    def to_pylist(self) -> builtins.list[Any]:
        """The values as Python objects."""
        return _arrays.to_python(self._array)

    def to_tensor(self, conversion: Callable[[Column], Any] | None = None) -> Any:
        """Convert with `conversion`, or by default.

        Numbers give a tensor, text a list, lists a `PackedList`, maps a `PackedMap`, and a
        nullable type a `WithPresence`.
        """
        return conversion(self) if conversion else _tensors.to_tensor(self._array, self.dtype)


class ListMethods:
    """What `Column.list` offers. A row that is None stays None."""

    __slots__ = ("_column",)

    def __init__(self, lists: Column) -> None:
        self._column = lists

    def length(self) -> Column:
        """The number of items in each row."""
        return self._column._derive(self._column._array.value_lengths().cast(pa.int64()))

    def slice(self, start: int = 0, stop: int | None = None) -> Column:
        """`row[start:stop]` of each row."""
        if start < 0 or (stop is not None and stop < 0):
            raise NotImplementedError("list.slice takes no negative bounds. Use map for those.")
        return Column(_lists.cut(self._column._array, start, stop), self._column._dtype)

    def prepend(self, item: Any) -> Column:
        """Each row with `item` in front."""
        return self._insert(item, front=True)

    def append(self, item: Any) -> Column:
        """Each row with `item` at the end."""
        return self._insert(item, front=False)

    def _insert(self, item: Any, front: bool) -> Column:
        lists, dtype = self._column._array, self._column.dtype
        assert isinstance(dtype, dt.List)
        if pa.types.is_null(lists.type.value_type):
            items = _arrays.from_python([item])
            return Column(_lists.insert(lists.cast(pa.list_(items.type)), items, front=front))
        items = _arrays.from_python([item], dtype.item_dtype)
        return Column(_lists.insert(lists, items, front=front), dtype)


def _refuse_columns(columns: Sequence[str] | None) -> None:
    if columns is not None:
        raise TypeError("columns= picks columns of a DataFrame; a Column has none.")


def mask_of(predicate: Callable[..., Any] | Iterable[bool], rows: Iterable[Any]) -> Column:
    """The boolean column that a predicate on spread rows, or a ready mask, stands for."""
    mask = [bool(predicate(*row)) for row in rows] if callable(predicate) else predicate
    result = column(mask)
    if len(result) and not isinstance(result.dtype, dt.Boolean):
        raise TypeError(f"filter takes a function or booleans, not {result.dtype}.")
    return result


def map_rows(
    inputs: Sequence[Column], arg: Lookup, na_action: str | None, dtype: dt.DType | None
) -> Column:
    """`map` for any number of input columns."""
    if na_action not in (None, "ignore"):
        raise ValueError(f'na_action is None or "ignore", not {na_action!r}.')
    arrays = [source._array for source in inputs]
    like = arrays[0].type
    whole = getattr(arg, "map_column", None)
    if whole is not None and len(arrays[0]) and not any(array.null_count for array in arrays):
        array = _arrays.plain(whole(*arrays))
        array = _arrays.prefer(array, like) if dtype is None else _arrays.conform(array, dtype)
    else:
        fn = _looking_up(arg) if isinstance(arg, Mapping) else arg
        rows = zip(*map(_arrays.to_python, arrays), strict=True)
        values = [None if na_action and None in row else fn(*row) for row in rows]
        if dtype is None and (dtype := _arrays.returned_dtype(fn)) and na_action:
            dtype = dtype.with_null(dtype.nullable or any(c.dtype.nullable for c in inputs))
        array = _arrays.from_python(values, dtype, like)
    if dtype is None and na_action:
        return inputs[0]._derive(array, *inputs[1:])
    return Column(array, dtype)


def _looking_up(table: Mapping[Any, Any]) -> Callable[..., Any]:
    has_default = hasattr(table, "__missing__")

    def look_up(*row):  # type: ignore[no-untyped-def]  # An annotation would be read as a dtype.
        key = row[0] if len(row) == 1 else row
        return table[key] if has_default else table.get(key)

    return look_up


def transform_whole(
    inputs: Sequence[Any], func: Callable[..., Any], dtype: dt.DType | None, format: str
) -> Any:
    """`transform` for any number of columns, or for a frame."""
    if format not in ("column", "python", "torch"):
        raise ValueError(f'format is "column", "python" or "torch", not {format!r}.')
    arguments = inputs
    if format != "column":
        arguments = [x.to_pylist() if format == "python" else x.to_tensor() for x in inputs]
    result = func(*arguments)
    if dtype is None and format == "python":
        annotated = _arrays.returned_dtype(func)
        dtype = annotated.item_dtype if isinstance(annotated, dt.List) else None
    if isinstance(result, _tensors.PackedList | _tensors.WithPresence):
        result = _tensors.from_tensor(result)
    if isinstance(result, Column):
        result = column(result, dtype)
    elif not isinstance(result, Operators):
        like = inputs[0]._array.type if isinstance(inputs[0], Column) else None
        result = Column(_arrays.from_any(result, dtype, like), dtype)
    if len(result) != len(inputs[0]):
        raise ValueError(
            f"transform must keep the length, but {len(inputs[0])} rows became {len(result)}. "
            "Use filter to remove rows."
        )
    return result

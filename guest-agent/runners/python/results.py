"""Gives a function's result a JSON form, if `json` has none for it.

Classes are known by their names, so that nothing has to be imported.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

PLAIN = str, int, float, type(None)
# In attoseconds, the finest unit that numpy has.
SECOND = 10**18
DAY = 86_400 * SECOND
UNITS = {
    **{"W": 7 * DAY, "D": DAY, "h": 3600 * SECOND, "m": 60 * SECOND, "s": SECOND},
    **{"ms": 10**15, "us": 10**12, "ns": 10**9, "ps": 10**6, "fs": 10**3, "as": 1},
}


def to_plain(value: Any) -> object:
    """Returns what it does not know unchanged, for `json` to refuse."""
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, list | tuple):
        return [to_plain(it) for it in value]
    if isinstance(value, dict):
        plain = {to_key(key): to_plain(it) for key, it in value.items()}
        if len(plain) < len(value):
            raise ValueError("two keys of a dict have the same JSON form")
        return plain
    kind = type(value)
    for base in kind.__mro__:
        if convert := CONVERTERS.get((str(base.__module__).partition(".")[0], base.__name__)):
            return convert(value)
    if hasattr(kind, "__dataclass_fields__"):
        fields = __import__("dataclasses").fields(value)
    elif (fields := getattr(kind, "__attrs_attrs__", None)) is None:
        return value
    return {it.name: to_plain(getattr(value, it.name)) for it in fields}


def to_key(key: object) -> object:
    plain = to_plain(key)
    return plain if isinstance(plain, PLAIN) else key


def present(value: Any) -> Any:
    """Refuses NaT, which is to times what NaN is to numbers."""
    if value != value:
        raise ValueError("NaT is not a time")
    return value


def from_time(value: Any) -> object:
    return present(value).isoformat()


def from_timedelta(value: Any) -> str:
    seconds = value.days * DAY + value.seconds * SECOND
    # pandas adds the nanoseconds.
    fraction = value.microseconds * UNITS["us"] + getattr(value, "nanoseconds", 0) * UNITS["ns"]
    return format_duration(seconds + fraction)


def from_timedelta64(value: Any) -> str:
    unit, step = __import__("numpy").datetime_data(present(value).dtype)
    count = int(value.astype("int64")) * step
    if unit in ("Y", "M"):
        return f"{'-' * (count < 0)}P{abs(count)}{unit}"
    if unit not in UNITS:
        raise ValueError("a timedelta64 has no unit")
    return format_duration(count * UNITS[unit])


def format_duration(attoseconds: int) -> str:
    """As in ISO 8601: `P1DT2H3M4.5S`."""
    days, rest = divmod(abs(attoseconds), DAY)
    hours, rest = divmod(rest, UNITS["h"])
    minutes, rest = divmod(rest, UNITS["m"])
    time = (f"{hours}H" if hours else "") + (f"{minutes}M" if minutes else "")
    if rest or not attoseconds:
        time += f"{rest // SECOND}.{rest % SECOND:018}".rstrip("0").rstrip(".") + "S"
    sign = "-" if attoseconds < 0 else ""
    return f"{sign}P" + (f"{days}D" if days else "") + (f"T{time}" if time else "")


def from_decimal(value: Any) -> str:
    if not value.is_finite():
        raise ValueError(f"the Decimal {value} is not finite")
    return str(value)


def from_array(array: Any) -> object:
    if array.dtype.kind in "biuf" and array.itemsize <= 8:
        return array.tolist()
    if array.dtype.kind not in "mMV":
        return to_plain(array.tolist())
    # `tolist` would make plain integers of times in nanoseconds.
    items = iter(array.flat)

    def take(shape: tuple[int, ...]) -> object:
        return [take(shape[1:]) for _ in range(shape[0])] if shape else to_plain(next(items))

    return take(array.shape)


def from_record(record: Any) -> object:
    names = record.dtype.names
    return {name: to_plain(record[name]) for name in names} if names else record


def from_model(model: Any) -> object:
    # pydantic 1 has only `dict`.
    return to_plain(model.model_dump(mode="json") if hasattr(model, "model_dump") else model.dict())


# By top-level package and class.
CONVERTERS: dict[tuple[str, str], Callable[[Any], object]] = {
    ("datetime", "date"): from_time,
    ("datetime", "time"): from_time,
    ("datetime", "timedelta"): from_timedelta,
    ("decimal", "Decimal"): from_decimal,
    ("enum", "Enum"): lambda it: to_plain(it.value),
    ("fractions", "Fraction"): str,
    ("numpy", "bool"): bool,
    ("numpy", "bool_"): bool,
    ("numpy", "datetime64"): lambda it: str(present(it)),
    ("numpy", "floating"): float,
    ("numpy", "integer"): int,
    ("numpy", "mvoid"): from_record,
    ("numpy", "ndarray"): from_array,
    ("numpy", "timedelta64"): from_timedelta64,
    ("numpy", "void"): from_record,
    ("pathlib", "PurePath"): str,
    ("pydantic", "BaseModel"): from_model,
    ("uuid", "UUID"): str,
}

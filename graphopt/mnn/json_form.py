"""Tables in the JSON form that MNNConvert dumps and reads."""

import struct
from typing import Any

from graphopt.storage.payload import Payload
from graphopt.wire.flatbuf.table import Field, Kind, OpenEnum, Table, present


def to_json(table: Table, substitutes: dict[Table, Table] | None = None) -> dict[str, Any]:
    """The fields that are present, by name. A table in `substitutes` is given as its substitute."""
    substitutes = substitutes or {}

    def convert(field: Field, value: Any) -> Any:
        if isinstance(value, Payload):
            value = [number for (number,) in struct.iter_unpack("<" + field.code, value.read())]
        if isinstance(value, list):
            return [convert(field, item) for item in value]
        if isinstance(value, Table):
            return to_json(value, substitutes)
        if isinstance(value, OpenEnum):
            return value.name if value.is_known else value.value
        return _shortest(value) if field.code == "f" else value

    result: dict[str, Any] = {field.name + "_type": "NONE" for field in table.FIELDS if field.kind is Kind.UNION}
    for field, value in present(substitutes.get(table, table)):
        if field.kind is Kind.UNION:
            result[field.name + "_type"] = type(value).__name__
        result[field.name] = convert(field, value)
    return result


def _shortest(number: float) -> float:
    """The shortest decimal that reads back as the same float32."""
    stored = struct.pack("<f", number)
    candidates = (float(f"{number:.{digits}g}") for digits in range(6, 10))
    return next((short for short in candidates if abs(short) < 3.4e38 and struct.pack("<f", short) == stored), number)

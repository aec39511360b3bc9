"""Edit the footer of a Parquet file, which is in Thrift's compact protocol."""

import io

_STRUCT, _LIST, _BINARY = 12, 9, 8
_INTEGER_TYPES, _FIXED_SIZES = (4, 5, 6), {1: 0, 2: 0, 3: 1, 7: 8}
_SCHEMA_FIELD, _CHILD_COUNT_FIELD = 2, 5


def remove_group_annotations(footer: bytes) -> bytes:
    """Turn each list, map or other annotated group of the schema into a plain struct.

    Arrow rejects a whole file for one group that it cannot interpret. Field IDs are delta-encoded, and a reader skips
    unknown ones, so the largest delta after `num_children` hides the annotations without changing the footer's length.

    Raises:
        ValueError: `footer` is malformed.
    """
    stream, edited = io.BytesIO(footer), bytearray(footer)

    def read_varint(shift: int = 0) -> int:
        (byte,) = stream.read(1 if shift < 64 else 0)
        return (byte & 0x7F) << shift | (read_varint(shift + 7) if byte & 0x80 else 0)

    def skip_value(value_type: int, depth: int) -> int:
        """Return a non-zero result only for a non-zero integer."""
        if value_type in _INTEGER_TYPES:
            return read_varint()
        if value_type == _STRUCT and depth < 16:
            skip_struct(depth + 1)
        elif value_type == _LIST and not depth:
            (header,) = stream.read(1)
            for _ in range(read_varint() if header >> 4 == 15 else header >> 4):
                skip_struct(1)
        elif value_type == _BINARY or value_type in _FIXED_SIZES:
            stream.read(min(read_varint(), len(footer)) if value_type == _BINARY else _FIXED_SIZES[value_type])
        else:
            raise ValueError(f"unexpected Thrift type {value_type}")
        return 0

    def skip_struct(depth: int) -> None:
        field_id = 0
        while depth or field_id != _SCHEMA_FIELD:
            (header,) = stream.read(1)
            if not header:
                return
            field_id = field_id + (header >> 4) if header >> 4 else read_varint() >> 1
            is_group = skip_value(header & 15, depth) and (depth, field_id) == (1, _CHILD_COUNT_FIELD)
            if is_group and footer[stream.tell() : stream.tell() + 1] >= b"\x10":
                edited[stream.tell()] |= 0xF0

    skip_struct(0)
    return bytes(edited)

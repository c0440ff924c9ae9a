"""Reading `tf.train.SequenceExample` records of byte strings, without TensorFlow.

The record checksums are skipped, so the caller must have verified the content.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_RECORD_HEADER = struct.Struct("<QI")  # the payload's length, and the CRC of that length
_RECORD_FOOTER_BYTES = 4  # the CRC of the payload


class SequenceExample(NamedTuple):
    """The `bytes_list` features of an example, by name. Features of other types have no values."""

    context: dict[str, list[bytes]]
    feature_lists: dict[str, list[bytes]]  # the values of all time steps, in order


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the integer at `offset`, and the offset after it."""
    value = shift = 0
    while data[offset] & 0x80:
        value |= (data[offset] & 0x7F) << shift
        offset, shift = offset + 1, shift + 7
    return value | data[offset] << shift, offset + 1


def _select_fields(message: bytes, *field_numbers: int) -> list[bytes]:
    """Return the values at a path of field numbers, in a protobuf message of length-delimited fields."""
    if not field_numbers:
        return [message]
    values, offset = [], 0
    while offset < len(message):
        tag, offset = _read_varint(message, offset)
        length, offset = _read_varint(message, offset)
        if tag >> 3 == field_numbers[0]:
            values += _select_fields(message[offset : offset + length], *field_numbers[1:])
        offset += length
    return values


def _parse_map(entries: list[bytes], *value_path: int) -> dict[str, list[bytes]]:
    return {_select_fields(entry, 1)[0].decode(): _select_fields(entry, 2, *value_path) for entry in entries}


def iter_sequence_examples(content: bytes) -> Iterator[SequenceExample]:
    """Yield the examples in the content of a TFRecord file."""
    offset = 0
    while offset < len(content):
        length, _ = _RECORD_HEADER.unpack_from(content, offset)
        offset += _RECORD_HEADER.size
        message = content[offset : offset + length]
        offset += length + _RECORD_FOOTER_BYTES
        yield SequenceExample(
            _parse_map(_select_fields(message, 1, 1), 1, 1),  # Feature.bytes_list.value
            _parse_map(_select_fields(message, 2, 1), 1, 1, 1),  # FeatureList.feature.bytes_list.value
        )

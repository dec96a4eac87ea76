"""The same program must be the same bytes, but XLA numbers each HLO module by a counter of its process."""

_ID_FIELD = 5
_VARINT, _LENGTH_DELIMITED = 0, 2


def without_module_id(proto: bytes) -> bytes:
    """Drop the `id` field of a serialized `HloModuleProto`."""
    position = 0
    while position < len(proto):
        tag, after_tag = _varint(proto, position)
        value, end = _varint(proto, after_tag)
        if tag == _ID_FIELD << 3 | _VARINT:
            return proto[:position] + proto[end:]
        if tag >> 3 > _ID_FIELD:  # Fields are written in order.
            break
        position = end + value * (tag & 7 == _LENGTH_DELIMITED)
    return proto


def _varint(data: bytes, position: int) -> tuple[int, int]:
    end = next(index for index in range(position, len(data)) if data[index] < 0x80) + 1
    return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(data[position:end])), end

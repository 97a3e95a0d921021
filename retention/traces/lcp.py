"""PrefixSim's binary traces, in libCacheSim's `lcp` format, as rows like those of any other log."""

import io
import struct
from collections.abc import Iterator

import numpy as np

from retention.traces.rows import Row
from specjax.io import limits
from specjax.io.errors import require
from specjax.io.packing import Packed

_MAGIC = struct.pack("<Q", 0x6C63_7000_0000_0001)
# The version, the requests, the tokens in a block, the types' names, and the magic again.
_HEADER = struct.Struct("<8xQ8xq56xq8x1024s7056x8s")
# The arrival, the blocks, the prompt's and the answer's tokens, and the type. -1 is unknown.
_REQUEST = struct.Struct("<q40xIii4xi")
_BLOCK = np.dtype([("id", "<u8"), ("next_access", "<i8")])
_NAME_BYTES = 32


def is_lcp(stream: io.BufferedReader) -> bool:
    return stream.peek(len(_MAGIC)).startswith(_MAGIC)


def rows(file: Packed) -> Iterator[tuple[int, Row]]:
    """Each request with its number. A partial last block is left out."""
    damaged = f"{file.name} is damaged or cut short. Copy it again."

    def take(size: int) -> bytes:
        data = file.stream.read(size)
        require(len(data) == size, damaged)
        return data

    version, requests, block_size, names, magic = _HEADER.unpack(take(_HEADER.size))
    require(magic == _MAGIC and block_size > 0, damaged)
    require(version == 1, f"{file.name} has lcp version {version}; this release reads version 1.")
    types = {
        code: names[start : start + _NAME_BYTES].partition(b"\0")[0].decode(errors="replace")
        for code, start in enumerate(range(0, len(names), _NAME_BYTES))
    }
    for number in range(1, requests + 1):
        arrival, count, prompt, output, kind = _REQUEST.unpack(take(_REQUEST.size))
        require(count <= limits.REQUEST_IDS, damaged)
        ids = np.frombuffer(take(count * _BLOCK.itemsize), _BLOCK)["id"]
        row = {
            "lcp_arrival": arrival,
            "block_size": block_size,
            "block_ids": ids[: count if prompt < 0 else prompt // block_size].tolist(),
            "input_length": None if prompt < 0 else prompt,
            "output_length": None if output < 0 else output,
            "type": types.get(kind),
        }
        yield number, row
    require(not file.stream.read(1), damaged)

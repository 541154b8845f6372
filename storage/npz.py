"""Compressed .npz files, deflated by ISA-L, which is many times faster than zlib.

`zipfile` takes no other compressor, so the three records of a one-member zip are written here.
They carry no clock time, so equal arrays give equal bytes.
"""

import io
import struct

import numpy as np
from isal import isal_zlib

_MEMBER = b"arr_0.npy"
_ZIP_VERSION, _DEFLATED, _FIRST_OF_1980 = 20, 8, 0x21


def npz_bytes(array: np.ndarray) -> bytes:
    """What `numpy.savez_compressed(file, array)` stores, for an array under 4 GB."""
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, np.lib.format.header_data_from_array_1_0(array))
    header, values = buffer.getvalue(), array.ravel(order="A").data.cast("B")
    packer = isal_zlib.compressobj(1, wbits=-15)
    packed = [packer.compress(header), packer.compress(values), packer.flush()]
    size, crc = sum(map(len, packed)), isal_zlib.crc32(values, isal_zlib.crc32(header))
    entry = struct.pack(
        "<5H3L2H",
        *(_ZIP_VERSION, 0, _DEFLATED, 0, _FIRST_OF_1980),
        *(crc, size, len(header) + len(values), len(_MEMBER), 0),
    )
    local = b"PK\x03\x04" + entry + _MEMBER
    directory = b"PK\x01\x02" + struct.pack("<H", _ZIP_VERSION) + entry + bytes(14) + _MEMBER
    end = struct.pack("<4H2LH", 0, 0, 1, 1, len(directory), len(local) + size, 0)
    return b"".join([local, *packed, directory, b"PK\x05\x06", end])

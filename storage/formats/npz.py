"""Compressed .npz files, deflated by ISA-L, which is many times faster than zlib.

`zipfile` takes no other compressor, so the three records of a one-member zip are written here.
They carry no clock time, so equal arrays give equal bytes.
"""

import functools
import io
import struct

import numpy as np
from isal import igzip_lib

_MEMBER = b"arr_0.npy"
_ZIP_VERSION, _DEFLATED, _FIRST_OF_1980 = 20, 8, 0x21


def npz_bytes(array: np.ndarray) -> bytes:
    """What `numpy.savez_compressed(file, array)` stores, for an array under 4 GB."""
    member = b"".join([_header(array.dtype, array.shape), np.ascontiguousarray(array).data])
    # Compress in one call, since each call releases the GIL and must wait to get it back. The
    # output ends in gzip's CRC and size.
    packed = memoryview(igzip_lib.compress(member, 1, igzip_lib.COMP_GZIP_NO_HDR))
    (crc, _), packed = struct.unpack("<2L", packed[-8:]), packed[:-8]
    entry = struct.pack(
        "<5H3L2H",
        *(_ZIP_VERSION, 0, _DEFLATED, 0, _FIRST_OF_1980),
        *(crc, len(packed), len(member), len(_MEMBER), 0),
    )
    local = b"PK\x03\x04" + entry + _MEMBER
    directory = b"PK\x01\x02" + struct.pack("<H", _ZIP_VERSION) + entry + bytes(14) + _MEMBER
    end = struct.pack("<4H2LH", 0, 0, 1, 1, len(directory), len(local) + len(packed), 0)
    return b"".join([local, packed, directory, b"PK\x05\x06", end])


@functools.lru_cache(maxsize=1024)
def _header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    buffer = io.BytesIO()
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()

"""Detecting truncated video files from the sizes that their containers declare.

Most of FFmpeg's demuxers signal a normal end of file after a truncation, and skip corrupt data with only a log line.
"""

import os
import struct
from pathlib import Path
from typing import BinaryIO

_EBML_SEGMENT, _EBML_CLUSTER = 0x18538067, 0x1F43B675
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MAX_OGG_PAGE_BYTES = 65307


def is_container_complete(path: Path, format_name: str) -> bool:
    """Return False if the structure of `path` shows missing data. `format_name` is the name of FFmpeg's demuxer."""
    if (check_structure := _STRUCTURE_CHECKS.get(format_name.partition(",")[0])) is None:
        return True
    with path.open("rb") as file:
        return check_structure(file, os.fstat(file.fileno()).st_size)


def _read_bytes_at(file: BinaryIO, offset: int, byte_count: int) -> bytes:
    """Return `byte_count` bytes of `file` from `offset`, padded with zeros past the end of the file."""
    file.seek(offset)
    return file.read(byte_count).ljust(byte_count, b"\0")


def _check_mp4(file: BinaryIO, file_size: int) -> bool:
    """Return whether the top-level mdat, moof and moov boxes of the MP4 `file` fit in `file_size` bytes."""
    offset = 0
    while offset + 8 <= file_size:
        box_size, box_type, large_size = struct.unpack(">I4sQ", _read_bytes_at(file, offset, 16))
        box_size = large_size if box_size == 1 else box_size
        if box_size < 8 or offset + box_size > file_size:  # a size of 0 extends to the end of the file
            return box_size == 0 or box_type not in (b"mdat", b"moof", b"moov")
        offset += box_size
    return True


def _check_avi(file: BinaryIO, file_size: int) -> bool:
    """Return whether the frame chunks of the AVI `file` fit in `file_size` bytes, and its index is not zeroed."""
    offset, riff_end, previous_list_type = 0, 0, b""
    while offset + 8 <= file_size:
        chunk_id, chunk_size, list_type = struct.unpack("<4sI4s", _read_bytes_at(file, offset, 12))
        if chunk_id != b"RIFF" and offset >= riff_end:
            return True
        if chunk_size == 0xFFFFFFFF:  # written to a pipe, or never finalized
            return True
        if not any(chunk_id):
            return previous_list_type != b"movi"
        if chunk_id == b"RIFF":
            offset, riff_end = offset + 12, offset + 8 + chunk_size
        elif offset + 8 + chunk_size > file_size and chunk_id in (b"LIST", b"idx1"):
            return chunk_id == b"idx1"  # all frames precede the index
        else:
            offset, previous_list_type = offset + 8 + chunk_size + chunk_size % 2, list_type
    return riff_end <= file_size + 8 or previous_list_type == b"movi"


def _check_matroska(file: BinaryIO, file_size: int) -> bool:
    """Return whether each segment and cluster element of the Matroska `file` is valid and fits in `file_size` bytes."""
    offset, segment_end = 0, file_size
    while offset < segment_end:
        header = _read_bytes_at(file, offset, 12)
        id_length = 9 - header[0].bit_length()
        if id_length > 4 or (size_length := 9 - header[id_length].bit_length()) > 8:
            return False
        element_id, unknown_size = int.from_bytes(header[:id_length]), (1 << 7 * size_length) - 1
        element_size = int.from_bytes(header[id_length : id_length + size_length]) & unknown_size
        offset += id_length + size_length
        if element_size != unknown_size and offset + element_size > file_size:  # live recordings declare no size
            return False
        if element_id == _EBML_SEGMENT and element_size not in (0, unknown_size):
            segment_end = offset + element_size
        if element_id not in (_EBML_SEGMENT, _EBML_CLUSTER):
            offset += element_size
    return True


def _check_asf(file: BinaryIO, file_size: int) -> bool:
    """Return whether the data object of the ASF `file` fits in `file_size` bytes, or its broadcast flag is set."""
    header_size = int.from_bytes(_read_bytes_at(file, 16, 8), "little")
    properties = _read_bytes_at(file, 0, min(header_size, 1 << 20)).partition(_ASF_FILE_PROPERTIES)[2]
    if header_size > file_size or len(properties) < 76 or properties[72] & 1:
        return True
    return header_size + int.from_bytes(_read_bytes_at(file, header_size + 16, 8), "little") <= file_size


def _check_flv(file: BinaryIO, file_size: int) -> bool:
    """Return whether the FLV `file` ends with a complete tag: an 11-byte header, its data, and their total size."""
    tag_size = int.from_bytes(_read_bytes_at(file, file_size - 4, 4))
    tag_offset = file_size - 4 - tag_size
    return tag_offset > 0 and int.from_bytes(_read_bytes_at(file, tag_offset + 1, 3)) + 11 == tag_size


def _check_ogg(file: BinaryIO, file_size: int) -> bool:
    """Return whether the last page of the Ogg `file` has its 27-byte header, segment table and all segments."""
    tail_size = min(file_size, _MAX_OGG_PAGE_BYTES)
    _, capture_pattern, page = _read_bytes_at(file, file_size - tail_size, tail_size).rpartition(b"OggS")
    page = capture_pattern + page
    return len(page) > 26 and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])


def _check_mpegts(file: BinaryIO, file_size: int) -> bool:
    """Return whether the last two packets of the MPEG-TS `file`, of 188, 192 or 204 bytes each, are complete."""
    trailer = _read_bytes_at(file, max(file_size - 408, 0), 408)
    return any(
        trailer[-offset] == trailer[-offset - stride] == 0x47 for offset, stride in ((188, 188), (188, 192), (204, 204))
    )


_STRUCTURE_CHECKS = {"mov": _check_mp4, "avi": _check_avi, "matroska": _check_matroska, "asf": _check_asf}
_STRUCTURE_CHECKS |= {"flv": _check_flv, "ogg": _check_ogg, "mpegts": _check_mpegts}

"""Records of the files that Tercel generated, so that they are not read back as input or as reviewed labels.

Each directory that receives files gets a hidden manifest with one row per file: name, role, size and content hash. A
manifest has a unique name and describes only its own directory, so directories can be moved, copied and merged. A file
whose content no longer matches its row is treated as user data.
"""

import hashlib
import os
import threading
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from tercel.errors import OutputError
from tercel.utils.file_io import StrPath, create_directory, create_unique_directory, read_bytes

Role = Literal["output", "draft", "classes", "copy"]
"""output: a rendered image or results. draft: a predicted label file. classes: the class list of drafts. copy: the copy
of an input image that accompanies a draft."""

MANIFEST_PREFIX = ".tercel-manifest-"
FORMAT_1_MARKER = ".tercel-output"
"""Format 1 marked an entire output directory with this empty file."""


class _ManifestRow(msgspec.Struct, array_like=True):
    name: bytes
    role: Role
    size: int
    digest: str


class ManifestWriter:
    """Records generated files. It is thread-safe, and each row is flushed immediately, so it needs no closing."""

    def __init__(self) -> None:
        self._manifest_name = f"{MANIFEST_PREFIX}{uuid.uuid4().hex[:12]}"
        self._lock = threading.Lock()

    def write_file(self, path: Path, content: bytes, role: Role) -> None:
        """Write `content` to `path`. The row is written first, so an interruption leaves no unrecorded file."""
        self._append_row(path, role, len(content), hashlib.sha256(content).hexdigest())
        path.write_bytes(content)

    def record_file(self, path: Path, role: Role = "output") -> None:
        """Add the existing file `path` to the manifest with `role`. The file must be closed."""
        self._append_row(path, role, path.stat().st_size, _hash_file(path))

    def _append_row(self, path: Path, role: Role, size: int, digest: str) -> None:
        row = msgspec.json.encode(_ManifestRow(os.fsencode(path.name), role, size, digest))
        with self._lock, path.with_name(self._manifest_name).open("ab") as manifest:
            manifest.write(row + b"\n")


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_generated_files(directory: Path, file_names: Iterable[str] | None = None) -> dict[str, Role]:
    """Return the role of each file directly in `directory` that is unchanged since Tercel wrote it.

    `file_names` is an optional precomputed listing of `directory`.
    """
    if file_names is None:
        file_names = [path.name for path in directory.glob(f"{MANIFEST_PREFIX}*")]
    roles: dict[str, Role] = {}
    get_digest = cache(_hash_file)
    for manifest_name in sorted(name for name in file_names if name.startswith(MANIFEST_PREFIX)):
        for line in read_bytes(directory / manifest_name).splitlines():
            with suppress(ValueError, OSError):  # a truncated last row, or a deleted file
                row = msgspec.json.decode(line, type=_ManifestRow)
                path = directory / Path(os.fsdecode(row.name)).name
                if path.stat().st_size == row.size and get_digest(path) == row.digest:
                    roles[path.name] = row.role
    return roles


def create_output_directory(out: StrPath | None, parent: str, name: str, planned_files: Iterable[str] = ()) -> Path:
    """Create and return `out`, or by default a new directory `parent/name`.

    Raise `OutputError` if one of `planned_files` (relative paths) exists and is not an unmodified generated file.
    """
    directory = create_unique_directory(Path(parent), name) if out is None else create_directory(Path(out).expanduser())
    if not (directory / FORMAT_1_MARKER).exists():
        get_roles = cache(find_generated_files)
        for path in (directory / planned_file for planned_file in planned_files):
            if path.is_file() and path.name not in get_roles(path.parent):
                message = f"{path} exists and would be replaced. Choose a new directory with --out."
                raise OutputError(message, parameter="out", value=out)
    return directory

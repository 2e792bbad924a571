"""Size-limited reading of text files, and atomic writing."""

import codecs
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from tercel.errors import DataError, OutputError

StrPath = str | os.PathLike[str]

MAX_LABEL_BYTES = 4 << 30
MAX_XML_BYTES = 1 << 30
MAX_TEXT_BYTES = 256 << 20
MAX_YAML_BYTES = 1 << 20
MAX_YAML_ALIASES = 32

RENAME_TIMEOUT_SECONDS = 10


def _make_file_error(path: Path, problem: str) -> DataError:
    return DataError(f"{path} {problem}", parameter="path", value=path)


def make_output_error(message: str, path: Path) -> OutputError:
    """Return an `OutputError` with `message`, for an output `path` that cannot be written."""
    return OutputError(message, parameter="out", value=path)


def read_bytes(path: Path, limit: int = MAX_LABEL_BYTES) -> bytes:
    """Return the content of `path`. Raise `DataError` if it is unreadable or larger than `limit` bytes."""
    try:
        if (size := path.stat().st_size) > limit:
            raise _make_file_error(path, f"has {size:,} bytes; the limit for this file type is {limit:,}. Split it.")
        return path.read_bytes()
    except OSError as error:
        message = f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        raise DataError(message, parameter="path", value=path) from None


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _make_file_error(path, f"is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_lines(path: Path) -> list[str]:
    """Return the non-empty lines of `path`, stripped."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_json(path: Path, schema: Any = Any) -> Any:
    """Decode `path` as the type `schema`. Numeric strings are accepted as numbers."""
    import msgspec

    content = read_bytes(path)
    try:
        return msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8), type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise _make_file_error(path, f"has an unexpected value: {error}. Fix it, or export it again.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _make_file_error(path, f"is not valid UTF-8 JSON ({error}). Fix it, or export it again.") from None
    except RecursionError:
        raise _make_file_error(path, "nests deeper than the recursion limit. Export it again.") from None


def read_xml(path: Path) -> ElementTree.Element:
    content = read_bytes(path, MAX_XML_BYTES)
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise _make_file_error(path, "declares XML entities, which are not allowed. Inline their text.")
    try:
        return ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise _make_file_error(path, f"is not valid XML ({error}). Fix it, and save it as UTF-8.") from None


def read_yaml(path: Path, as_text: bool = False) -> dict[Any, Any]:
    """Return the mapping in `path`. With `as_text`, scalars are not converted from strings."""
    import yaml

    text = read_text(path, MAX_YAML_BYTES)
    try:
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > MAX_YAML_ALIASES:
            raise _make_file_error(path, f"uses more than {MAX_YAML_ALIASES} YAML aliases. Inline their values.")
        content = yaml.load(text, yaml.BaseLoader if as_text else yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise _make_file_error(path, f"is not valid YAML: {error}") from None
    if not isinstance(content, dict | None):
        raise _make_file_error(path, f"must contain 'key: value' lines; got a {type(content).__name__}.")
    return content or {}


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once the context exits without an error."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield temporary_path
        commit_file(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def commit_file(temporary_path: Path, path: Path) -> None:
    """Flush `temporary_path` and rename it to `path`, retrying while another process locks either file."""
    with temporary_path.open("rb+") as file:
        os.fsync(file.fileno())
    deadline = time.monotonic() + RENAME_TIMEOUT_SECONDS
    while True:
        try:
            temporary_path.replace(path)
            return
        except PermissionError as error:
            if time.monotonic() > deadline:
                raise PermissionError(error.errno, f"{path} is read-only, or open in another program") from None
            time.sleep(0.1)


def create_directory(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        message = f"Cannot create the directory {path}: {error.strerror}. Choose another with --out."
        raise make_output_error(message, path) from None
    return path


def create_unique_directory(parent: Path, name: str) -> Path:
    """Create and return the first of `parent/name`, `parent/name-2`, `parent/name-3`, ... that does not exist."""
    create_directory(parent)
    for suffix_number in count(1):
        path = parent / (name if suffix_number == 1 else f"{name}-{suffix_number}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        except OSError as error:
            message = f"Cannot write to {parent}: {error.strerror}. Choose another directory with --out."
            raise make_output_error(message, parent) from None
        break
    return path


@contextmanager
def use_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a new hidden directory in `parent`, and remove it on exit.

    `tempfile` is unsuitable on Windows: it retries indefinitely in a read-only directory (CPython issue 66305), and
    files that are moved out of its directories keep their owner-only permissions.
    """
    directory = create_unique_directory(parent, f".partial-{os.getpid()}")
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)

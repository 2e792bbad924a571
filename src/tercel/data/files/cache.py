"""A threaded map over files, whose results are cached outside the dataset directory."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from platformdirs import user_cache_path

from tercel.data.deduplication.fingerprint import FINGERPRINT_VERSION
from tercel.errors import TercelError
from tercel.utils.console import show_progress
from tercel.utils.file_io import read_bytes, write_atomically

T = TypeVar("T")
SignatureGetter = Callable[[Path], str]

_CACHE_VERSION = f"4.{FINGERPRINT_VERSION}"
_MAX_CHUNK_SIZE = 256


def get_cache_directory() -> Path:
    return Path(os.environ.get("TERCEL_CACHE") or user_cache_path("tercel"))


def get_cache_path(root: Path, purpose: str, suffix: str) -> Path:
    """Return a path in the cache directory that is unique to the dataset `root` and to `purpose`."""
    key = os.fsencode(f"{_CACHE_VERSION} {purpose} {root.resolve()}")
    return get_cache_directory() / f"{hashlib.sha1(key, usedforsecurity=False).hexdigest()[:16]}{suffix}"


def get_file_signature(path: Path) -> str:
    """Return the size and modification time of `path`, or an empty string if it is inaccessible."""
    with suppress(OSError):
        stat_result = path.stat()
        return f"{stat_result.st_size}:{stat_result.st_mtime_ns}"
    return ""


def hash_file(path: Path) -> str:
    return hashlib.sha1(read_bytes(path), usedforsecurity=False).hexdigest()


def map_files_cached(
    title: str,
    root: Path,
    names: Sequence[str],
    function: Callable[[str], T],
    result_type: Any,
    get_signature: SignatureGetter,
) -> list[T | TercelError]:
    """Return `function(name)`, or the error that it raised, for each of `names`.

    Results are serialized as `result_type` in a cache file per `root` and `title`. A cached result is valid while
    `get_signature(root / name)` is unchanged.
    """
    cache_path = get_cache_path(root, title, ".msgpack")
    cached_entries: dict[bytes, tuple[str, T]] = {}
    with suppress(OSError, msgspec.DecodeError):
        cached_entries = msgspec.msgpack.decode(cache_path.read_bytes(), type=dict[bytes, tuple[str, result_type]])
    new_entries: dict[bytes, tuple[str, T]] = {}

    def get_result(name: str) -> T | TercelError:
        try:
            signature, key = get_signature(root / name), os.fsencode(name)
            if key in cached_entries and cached_entries[key][0] == signature:
                return cached_entries[key][1]
            new_entries[key] = signature, function(name)
            return new_entries[key][1]
        except TercelError as error:
            return error.with_traceback(None)

    # Chunks amortize the pool's per-task overhead, and bound the delay of a KeyboardInterrupt.
    thread_count = min(os.cpu_count() or 1, 16)
    chunk_size = min(_MAX_CHUNK_SIZE, len(names) // (4 * thread_count) + 1)
    chunks = [names[start : start + chunk_size] for start in range(0, len(names), chunk_size)]
    results: list[T | TercelError] = []
    with ThreadPoolExecutor(thread_count) as pool, show_progress(title, len(names)) as advance_progress:
        for chunk_results in pool.map(lambda chunk: [get_result(name) for name in chunk], chunks):
            results += chunk_results
            advance_progress(len(chunk_results))
    if new_entries:
        with suppress(OSError):  # the cache is optional, and its directory may be read-only
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(cache_path) as temporary_path:
                temporary_path.write_bytes(msgspec.msgpack.encode(cached_entries | new_entries))
    return results

"""Downloading a file with pooch, which moves it into the cache only once it is complete and verified."""

import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tercel import __version__
from tercel.utils.console import show_progress

_MEGABYTE = 1 << 20
_MAX_BYTE_COUNT = 1 << 30
_TIMEOUT_SECONDS = 30


def download_file(url: str, path: Path, find_corruption: Callable[[Path], str | None]) -> None:
    """Download `url` to `path`, or raise `OSError`.

    `find_corruption` returns why a file is invalid, or None. It replaces pooch's `known_hash`, which requires the full
    hash, whereas publishers provide only a prefix.
    """
    import ssl

    import pooch
    import requests

    def download_and_verify(url: str, temporary_path: str, _: Any) -> None:
        Path(temporary_path).unlink()  # pooch creates it with mode 0600, which would ignore a shared cache's umask.
        downloader = pooch.HTTPDownloader(
            progressbar=_ProgressBar(stack, Path(temporary_path)),
            chunk_size=_MEGABYTE,
            timeout=_TIMEOUT_SECONDS,
            headers={"User-Agent": f"tercel/{__version__}"},
            # The system's bundle holds a proxy's certificate. Without one, requests uses certifi's.
            verify=os.environ.get("REQUESTS_CA_BUNDLE") or ssl.get_default_verify_paths().cafile or True,
        )
        downloader(url, temporary_path, None)
        if problem := find_corruption(Path(temporary_path)):
            raise OSError(problem)

    with ExitStack() as stack:
        stack.callback(pooch.get_logger().setLevel, pooch.get_logger().level)
        pooch.get_logger().setLevel("WARNING")
        try:
            pooch.retrieve(url, None, path.name, path.parent, downloader=download_and_verify)
        except requests.exceptions.ChunkedEncodingError:
            raise OSError(f"the connection closed before {path.name} was completely downloaded") from None
        except requests.exceptions.SSLError as error:
            raise OSError(f"{error}. Set REQUESTS_CA_BUNDLE to the certificate file of your proxy or mirror") from None


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _ProgressBar:
    """The tqdm interface that pooch calls, on Tercel's console. It also enforces the size limit."""

    def __init__(self, stack: ExitStack, path: Path) -> None:
        self._stack, self._path, self._megabyte_count = stack, path, 0

    def _start_progress(self, total: int) -> None:
        self._check_size(total)
        self._advance = self._stack.enter_context(show_progress("Downloading, MB", total // _MEGABYTE + 1))

    total = property(fset=_start_progress)

    def update(self, _: int) -> None:
        """Advance the bar to the file's size. The argument is ignored: pooch passes the requested chunk size."""
        self._check_size(byte_count := self._path.stat().st_size)
        self._advance(byte_count // _MEGABYTE - self._megabyte_count)
        self._megabyte_count = byte_count // _MEGABYTE

    def reset(self) -> None: ...

    def close(self) -> None: ...

    @staticmethod
    def _check_size(byte_count: int) -> None:
        if byte_count > _MAX_BYTE_COUNT:
            raise OSError(f"its size of {byte_count:,} bytes exceeds the limit of {_MAX_BYTE_COUNT:,} bytes")

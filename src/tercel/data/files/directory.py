"""The files of a dataset directory, and the record of which ones the readers used."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from tercel.data.files.file_index import FileIndex
from tercel.data.files.listing import Listing, list_directory
from tercel.data.files.paths import casefold_name, find_wrapper_directory, is_image
from tercel.errors import ConfigError, DataError

_LABEL_DIRECTORY = re.compile(r"^(anns?|gt|jsons?|meta(data)?|coco)$|annot|label")


def _resolve_listed_path(path: str, names: list[str]) -> str:
    """Return the relative `path` with the case and Unicode normalization that it has in `names`."""
    depth = path.count("/") + 1
    prefixes = {"/".join(name.split("/")[:depth]) for name in names}
    equivalents = (prefix for prefix in prefixes if casefold_name(prefix) == casefold_name(path))
    return path if path in prefixes else min(equivalents, default=path)


class DatasetDirectory:
    """The files of one dataset. `labels` restricts label files to one file, or to the subdirectories of that name."""

    def __init__(
        self, root: Path, names: list[str] | Listing, labels: str | None = None, input_file: str | None = None
    ) -> None:
        self.root, self.labels = root, labels
        self.input_file = input_file
        """The annotation file, if `data` was a file and not a directory."""
        self.listing = names if isinstance(names, Listing) else Listing(names)
        self.skipped = dict(self.listing.skipped)
        """The reason for each file that is known to be unused."""
        self.accessed: set[str] = set()
        """The files that were passed to `get_path`."""
        self.reserved: set[str] = set()
        """The label files that one reader has identified, which `find_label_files` therefore omits."""
        self.images: list[str] = []
        self.other_files: list[str] = []
        for name in self.listing.names:
            (self.images if is_image(name) else self.other_files).append(name)
        self._labels_at_any_depth = labels is not None and not (root / labels).exists()

    @classmethod
    def open(cls, path: Path, labels: str | None = None) -> "DatasetDirectory":
        """List the dataset at `path`, which is a directory or an annotation file."""
        if not path.exists():
            message = f"{path} does not exist. Pass a dataset directory or an annotation file."
            raise DataError(message, parameter="data", value=path)
        if path.is_dir():
            listing = list_directory(path)
            if labels is None:
                prefix = find_wrapper_directory(listing.names)  # such as the top-level directory of an archive
                return cls(path / prefix, listing.relative_to(prefix))
            subpath = Path(os.path.relpath(path / labels if (path / labels).exists() else labels, path)).as_posix()
            if (path / subpath).exists() and not subpath.startswith(".."):
                return cls(path, listing, _resolve_listed_path(subpath, listing.names))
            if not any(f"/{Path(labels).as_posix()}/" in name for name in listing.names):
                message = f"--labels {labels} is not in {path}. Pass a subdirectory of the dataset."
                raise ConfigError(message, parameter="labels", value=labels)
            return cls(path, listing, Path(labels).as_posix())
        if path.suffix.lower() in (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"):
            raise DataError(f"{path} is an archive. Extract it, and pass the directory.", parameter="data", value=path)
        root, input_file, listing = path.parent, path.name, list_directory(path.parent)
        # In the official COCO layout, annotations/ is a sibling of the image directories.
        if not any(map(is_image, listing.names)) and _LABEL_DIRECTORY.search(path.resolve().parent.name.lower()):
            root, input_file = path.resolve().parent.parent, f"{path.resolve().parent.name}/{input_file}"
            listing = list_directory(root)
        input_file = _resolve_listed_path(input_file, listing.names)
        return cls(root, listing, None if path.suffix.lower() in (".yaml", ".yml") else input_file, input_file)

    def mark_skipped(self, names: Iterable[str], reason: str) -> None:
        """Record why `names` are unused. `reason` is a plural noun phrase, such as "Lists that name no image"."""
        self.skipped.update(dict.fromkeys(names, reason))

    def exclude_files(self, names: set[str], reason: str) -> None:
        """Mark `names` as skipped with `reason`, and remove them from `images` and `other_files`."""
        if names:
            self.mark_skipped(sorted(names), reason)
            self.images = [name for name in self.images if name not in names]
            self.other_files = [name for name in self.other_files if name not in names]
            vars(self).pop("index", None)

    @cached_property
    def index(self) -> FileIndex:
        return FileIndex(self.images)

    def get_path(self, name: str) -> Path:
        self.accessed.add(name)
        return self.root / name

    def is_in_label_scope(self, name: str) -> bool:
        is_nested_match = self._labels_at_any_depth and f"/{self.labels}/" in name
        return is_nested_match or self.labels in (None, ".", name) or name.startswith(f"{self.labels}/")

    def find_label_files(self, *suffixes: str) -> list[str]:
        names = (name for name in self.other_files if name.lower().endswith(suffixes))
        return [name for name in names if self.is_in_label_scope(name) and name not in self.reserved]

    def find_by_name(self, *base_names: str) -> list[str]:
        """Return the non-image files whose lower-case name is in `base_names`, in that order, then by path depth."""
        matches = {name: key for name in self.other_files if (key := name.rpartition("/")[2].lower()) in base_names}
        return sorted(matches, key=lambda name: (base_names.index(matches[name]), name.count("/")))

    def read_head(self, name: str, byte_count: int = 1 << 16) -> bytes:
        """Return the first `byte_count` bytes of `name` for format detection, or no bytes if it is unreadable."""
        with suppress(OSError), (self.root / name).open("rb") as file:
            return file.read(byte_count)
        return b""

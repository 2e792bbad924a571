"""Expanding directories, patterns and list files to input files, and recording every skipped file."""

import glob
import logging
import os
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import takewhile
from pathlib import Path

from tercel.data.files.cache import hash_file
from tercel.data.files.listing import GENERATED, HIDDEN, NOT_REGULAR, list_directory
from tercel.data.files.manifest import FORMAT_1_MARKER, find_generated_files
from tercel.data.files.paths import is_image
from tercel.errors import DataError, format_list
from tercel.inference.video import is_video
from tercel.utils.console import log
from tercel.utils.file_io import StrPath, read_lines

NOT_MEDIA = "Files without an image or video suffix"
UNSEARCHED = "Directories whose files the pattern does not match"
LABEL_SET = "Label sets that Tercel wrote, with their copies of images"

_UNSUPPORTED_SUFFIXES = {
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw"),  # camera raw
    *(".czi", ".dcm", ".dicom", ".fits", ".lif", ".nd2", ".ndpi", ".nii", ".svs"),  # scientific
    *(".exr", ".hdr", ".j2k", ".jp2", ".jxl", ".pbm", ".pcx", ".pfm", ".psd", ".tga"),
}


def make_source_error(source: object, message: str) -> DataError:
    return DataError(message, parameter="sources", value=source)


class SourceFinder:
    """Finds input files. Any other file that it encounters is recorded in `skipped` or `unreadable`."""

    def __init__(self) -> None:
        self.skipped: dict[Path, str] = {}
        """The reason for each file that is not an input."""
        self.unreadable: list[str] = []
        """A message for each file that is an input, but is missing or in an unsupported format."""
        self._get_roles = cache(find_generated_files)

    def find_files(self, location: StrPath) -> list[tuple[Path, Path]]:
        """Return each file that `location` specifies, with the directory that its name is relative to."""
        if "://" in str(location) or str(location).startswith(("http:/", "https:/", "rtsp:/")):
            raise make_source_error(location, f"{location} is a URL, and only local files are read. Download it first.")
        files: list[tuple[Path, Path]] = []
        for path in self._expand_location(_make_absolute(location)):
            is_directory = os.path.isdir(path)  # noqa: PTH112
            files += [(file, path) for file in self._search_directory(path)] if is_directory else [(path, path.parent)]
        return files

    def select_inputs(self, paths: list[Path]) -> set[Path]:
        """Return `paths` without missing files, and without Tercel's output files unless all of `paths` are outputs."""
        existing_paths = []
        for path in paths:
            if os.path.exists(path):  # noqa: PTH110
                existing_paths.append(path)
            else:
                self.unreadable.append(f"There is no image, video or directory {path}. Check the path.")
        drawings = {path for path in existing_paths if self._get_roles(path.parent).get(path.name) == "output"}
        inputs = set(existing_paths) - drawings or drawings
        self.skipped |= dict.fromkeys(drawings, GENERATED)
        self.skipped = {path: reason for path, reason in sorted(self.skipped.items()) if path not in inputs}
        return inputs

    def log_skipped(self) -> None:
        paths_by_reason = defaultdict(list)
        for path, reason in self.skipped.items():
            paths_by_reason[reason].append(path)
        for reason, paths in paths_by_reason.items():
            level = logging.INFO if reason in (GENERATED, HIDDEN, LABEL_SET) else logging.WARNING
            log.log(level, f"{reason} are skipped ({len(paths):,}): {format_list(paths)}")

    def _expand_location(self, path: Path) -> list[Path]:
        """Return the paths in a list file, or the matches of a pattern, or else `path` itself."""
        if path.suffix.lower() == ".txt" and path.is_file():
            if not (lines := read_lines(path)) or any("\0" in line for line in lines):
                raise make_source_error(path, f"{path} is not a list of files. Write one path per line, in UTF-8.")
            exists = os.path.exists
            paths = (line if exists(line) and not exists(path.parent / line) else path.parent / line for line in lines)
            return list(map(_make_absolute, paths))
        if os.path.exists(path) or not glob.has_magic(str(path)):  # noqa: PTH110
            return [path]
        return self._match_pattern(path) or [path]

    def _search_directory(self, directory: Path) -> list[Path]:
        listing = list_directory(directory)
        self.skipped |= {directory / name: reason for name, reason in listing.skipped.items()}
        for name, reason in listing.skipped.items():
            if reason == NOT_REGULAR and _is_media(name):
                del self.skipped[directory / name]
                self.unreadable.append(f"{directory / name} is a broken link or a special file. Replace or remove it.")
        roles = listing.roles | {
            name: "copy" if is_image(name) and "_masks/" not in name else "draft" for name in listing.format_1_names
        }
        if not (files := self._select_media({directory / name: roles.get(name) for name in listing.names})):
            reasons = [f"{path.name}: {reason}" for path, reason in self.skipped.items() if directory in path.parents]
            details = f" ({format_list(self.unreadable + reasons, 3, '; ')})" if self.unreadable or reasons else ""
            message = f"{directory} contains no images or videos to predict on{details}. Check the path."
            raise make_source_error(directory, message)
        return files

    def _match_pattern(self, pattern: Path) -> list[Path]:
        """Return the images and videos that match `pattern`, or the matching directories if no such file matches."""
        root = next(filter(os.path.isdir, pattern.parents), Path(pattern.anchor))  # a Windows drive may be missing
        names = sorted(glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True))  # noqa: PTH207
        matches = {root / name: (root / name).is_dir() for name in names}

        @cache
        def is_format_1_output(directory: Path) -> bool:
            ancestors = takewhile(lambda ancestor: ancestor != root, (directory, *directory.parents))
            return any(os.path.exists(ancestor / FORMAT_1_MARKER) for ancestor in ancestors)  # noqa: PTH110

        roles: dict[Path, str | None] = {
            path: "output" if is_format_1_output(path.parent) else self._get_roles(path.parent).get(path.name)
            for path, is_directory in matches.items()
            if not is_directory
        }
        parents = {path.parent for path in matches}
        directories = [path for path, is_directory in matches.items() if is_directory and path not in parents]
        if not (files := self._select_media(roles)):
            return directories
        self.skipped |= dict.fromkeys(directories, UNSEARCHED)
        return files

    def _select_media(self, roles: Mapping[Path, str | None]) -> list[Path]:
        """Return the images and videos to predict on, and record other files. `roles` is None for user files."""
        originals = {file for file, role in roles.items() if role is None and _is_media(file.name)}
        original_stems = {(file.parent, file.stem) for file in originals}
        duplicates = _find_duplicates([file for file, role in roles.items() if role == "copy"], originals)
        media_files = []
        for file, role in roles.items():
            if file in originals or (role == "copy" and file not in duplicates):
                media_files.append(file)
            elif role:
                self.skipped[file] = GENERATED if role == "output" else LABEL_SET
            elif file.suffix.lower() not in _UNSUPPORTED_SUFFIXES:
                self.skipped[file] = NOT_MEDIA
            elif (file.parent, file.stem) in original_stems:  # a camera's RAW+JPEG mode
                self.skipped[file] = "Unsupported formats of images that are predicted on"
            else:
                self.unreadable.append(f"{file} is in an unsupported image format. Convert it to PNG, TIFF or JPEG.")
        return media_files


def _is_media(file_name: str) -> bool:
    return is_image(file_name) or is_video(file_name)


def _find_duplicates(copies: list[Path], originals: set[Path]) -> set[Path]:
    """Return the `copies` that have the same content as a file in `originals`, or are a frame of such a file."""
    if not copies:
        return set()
    original_names, copy_sizes = {file.name for file in originals}, {file.stat().st_size for file in copies}
    digests = {hash_file(file) for file in originals if file.is_file() and file.stat().st_size in copy_sizes}
    return {file for file in copies if file.parent.name in original_names or hash_file(file) in digests}


def _make_absolute(path: StrPath) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111

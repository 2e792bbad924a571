"""Directory traversal in which every file is either returned or recorded as skipped, with a reason."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from tercel.data.files.manifest import FORMAT_1_MARKER, MANIFEST_PREFIX, Role, find_generated_files
from tercel.data.files.paths import get_stem, is_image
from tercel.errors import DataError

MAX_FILES = 10_000_000

HIDDEN = "Hidden and system files"
GENERATED = "Drawings and results that Tercel wrote"
NOT_REGULAR = "Broken links and special files"

_SYSTEM_NAMES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found", "System Volume Information")
_LABEL_SET_DIRECTORIES = ("yolo/", "labelme/", "masks/")
_FORMAT_1_OUTPUT_SUFFIXES = (".jpg", ".mp4", ".json", ".csv")


@dataclass
class Listing:
    """The files under one directory. Names are relative, with forward slashes."""

    names: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each file that is not in `names`. A directory that was not entered ends with a slash."""
    roles: dict[str, Role] = field(default_factory=dict)
    """The role of each of `names` that is unchanged since Tercel wrote it."""
    format_1_names: set[str] = field(default_factory=set)
    """The subset of `names` in a label set of format 1, which recorded no hashes."""

    def relative_to(self, prefix: str) -> "Listing":
        """Return the listing of the subdirectory `prefix`, which contains all of `names`."""
        if not prefix:
            return self
        parent_path = "../" * prefix.count("/")
        skipped = {
            name.removeprefix(prefix) if name.startswith(prefix) else parent_path + name: reason
            for name, reason in self.skipped.items()
        }
        roles = {name.removeprefix(prefix): role for name, role in self.roles.items()}
        format_1_names = {name.removeprefix(prefix) for name in self.format_1_names}
        return Listing([name.removeprefix(prefix) for name in self.names], skipped, roles, format_1_names)


def list_directory(root: Path) -> Listing:
    """List the files under `root`, following symlinks. Hidden files and generated output files are skipped."""
    listing = Listing()
    is_format_1_set = f"{root.resolve().name}/" in _LABEL_SET_DIRECTORIES and (root / ".." / FORMAT_1_MARKER).exists()
    stack: list[tuple[str, frozenset[str], str | None]] = [("", frozenset(), None)]
    while stack:
        prefix, ancestors, marked_prefix = stack.pop()
        real_path = os.path.realpath(root / prefix)
        if real_path in ancestors:
            continue
        try:
            dir_entries = {dir_entry.name: dir_entry for dir_entry in os.scandir(real_path)}
        except OSError as error:
            message = f"Cannot list {root / prefix}: {error.strerror}. Check its permissions."
            raise DataError(message, parameter="data", value=root / prefix) from None
        marked_prefix = prefix if FORMAT_1_MARKER in dir_entries else marked_prefix
        roles = find_generated_files(Path(real_path), dir_entries)
        file_names = []
        for name, dir_entry in dir_entries.items():
            if name.startswith(".") or name in _SYSTEM_NAMES:
                if not name.startswith((MANIFEST_PREFIX, FORMAT_1_MARKER)):
                    listing.skipped[prefix + name + "/" * dir_entry.is_dir()] = HIDDEN
            elif dir_entry.is_dir():
                stack.append((f"{prefix}{name}/", ancestors | {real_path}, marked_prefix))
            elif dir_entry.is_file():
                file_names.append(name)
            else:
                listing.skipped[prefix + name] = NOT_REGULAR
        marked_subpath = "" if marked_prefix is None else prefix.removeprefix(marked_prefix)
        if is_format_1_set or marked_subpath.startswith(_LABEL_SET_DIRECTORIES):
            listing.format_1_names.update(prefix + name for name in file_names if name not in roles)
        elif marked_prefix:  # a marked `root` was passed explicitly, so its files are listed
            roles |= dict.fromkeys(_find_format_1_outputs(file_names), "output")
        _add_files(listing, prefix, file_names, roles)
        if len(listing.names) > MAX_FILES:
            message = f"{root} contains more than {MAX_FILES:,} files. Pass the subdirectory that contains the dataset."
            raise DataError(message, parameter="data", value=root)
    listing.names.sort()
    return listing


def _add_files(listing: Listing, prefix: str, file_names: list[str], roles: dict[str, Role]) -> None:
    for name in file_names:
        if (role := roles.get(name)) == "output":
            listing.skipped[prefix + name] = GENERATED
            continue
        listing.names.append(prefix + name)
        if role:
            listing.roles[prefix + name] = role


def _find_format_1_outputs(file_names: list[str]) -> list[str]:
    """Return the `file_names` that end with `_FORMAT_1_OUTPUT_SUFFIXES`, except pairs of image and label file."""
    labeled_stems = {get_stem(name) for name in file_names if is_image(name)}
    labeled_stems &= {get_stem(name) for name in file_names if name.endswith((".json", ".txt", ".xml"))}
    candidates = (name for name in file_names if name.endswith(_FORMAT_1_OUTPUT_SUFFIXES))
    return [name for name in candidates if get_stem(name) not in labeled_stems]

"""Resolution of the split paths of data.yaml or Darknet's .data file, which are often those of another machine."""

import posixpath
from collections.abc import Collection
from typing import Any

from tercel.data.diagnostics import Diagnostics
from tercel.data.files import paths
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.paths import casefold_name, get_parent, get_stem, infer_split
from tercel.data.readers.base import ReadContext, make_data_error
from tercel.errors import format_list
from tercel.utils.file_io import read_lines

PLACEHOLDER_VAL_KEY = "val_repeats_train"
"""Marks a data.yaml that has a `val` only because Ultralytics requires one."""
_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_NULL_VALUES = ("", "null", "Null", "NULL", "~", "None")

Settings = dict[str, Any]


def resolve_splits(
    context: ReadContext, settings: Settings, settings_file: str, labeled_images: set[str], background_images: set[str]
) -> dict[str, set[str]]:
    """Return the images of each split that `settings` declares.

    Args:
        context: The dataset's files, and the diagnostics that receive the paths that were not found.
        settings: The content of `settings_file`.
        settings_file: The path of data.yaml in the dataset's directory.
        labeled_images: The images with a label file.
        background_images: The images without a label file, in the directories of `labeled_images`.

    Raises:
        DataError: If a `train` or `val` path is not found, and some labeled images have no split.
    """
    directory, diagnostics = context.directory, context.diagnostics
    base_path, known_images = str(settings.get("path") or "").replace("\\", "/"), labeled_images | background_images
    settings_parent = get_parent(settings_file)
    all_directories, known_directories = _get_ancestors(directory.images), _get_ancestors(known_images)
    split_images: dict[str, set[str]] = {}
    invalid_paths: dict[str, list[str]] = {}
    for key, split in _SPLIT_KEYS.items():
        value = settings.get(key) or []
        images: set[str] = set()
        for declared_path in map(str, value if isinstance(value, list) else [value]):
            if declared_path in _NULL_VALUES:
                continue
            path = declared_path.replace("\\", "/")
            if list_file := _resolve_path(path, base_path, settings_parent, directory.other_files):
                matches = _read_image_list(directory, list_file, diagnostics)
            else:
                image_directory = _resolve_path(path, base_path, settings_parent, all_directories)
                image_directory = image_directory or _resolve_path(path, base_path, settings_parent, known_directories)
                matches = _list_images(directory, image_directory, known_images) if image_directory else set()
            if not matches and posixpath.normpath(path) == ".":
                matches = {name for name in known_images if get_parent(name) == settings_parent}
            images |= matches
            if not matches:
                invalid_paths.setdefault(split, []).append(f"'{key}: {declared_path}'")
        if images & known_images:
            split_images[split] = split_images.get(split, set()) | images
        elif images and split == "train":
            invalid_paths.setdefault(split, []).append(f"'{key}: {value}'")
        elif images:
            diagnostics.add_warning("Splits without label files were skipped", [f"{settings_file} ({key})"])
    if PLACEHOLDER_VAL_KEY in settings and split_images.get("val") == split_images.get("train"):
        split_images.pop("val", None)
    if test_paths := invalid_paths.pop("test", None):
        diagnostics.notes.append(f"{settings_file}: {format_list(test_paths)} matches no images.")
    if invalid_paths and directory.labels is None:  # else the paths may be outside the selected directory
        _assign_remaining_images(split_images, invalid_paths, labeled_images, known_images, settings_file, diagnostics)
    return split_images


def _assign_remaining_images(
    split_images: dict[str, set[str]],
    invalid_paths: dict[str, list[str]],
    labeled_images: set[str],
    known_images: set[str],
    settings_file: str,
    diagnostics: Diagnostics,
) -> None:
    """Add to `split_images` the images whose directory name implies a split in `invalid_paths`.

    Raise `DataError` if labeled images remain unassigned, or if the training split remains unresolved.
    """
    root_prefix = paths.find_wrapper_directory(known_images)
    unassigned_images = known_images.difference(*split_images.values())
    splits = {image: infer_split(get_parent(image.removeprefix(root_prefix))) for image in unassigned_images}
    if not split_images and len(set(map(get_parent, labeled_images))) == 1:  # the images were never split
        splits = dict.fromkeys(splits, "train")
    declarations = [path for split_paths in invalid_paths.values() for path in split_paths]
    allowed_splits = {"test", *(split for split in ("train", "val") if split not in split_images)}
    orphan_images = (image for image in labeled_images & splits.keys() if splits[image] not in allowed_splits)
    unassigned_parents = sorted({get_parent(image) or "." for image in orphan_images})
    for image, split in splits.items():
        if split in allowed_splits - {"test"}:
            split_images.setdefault(str(split), set()).add(image)
    if unassigned_parents or ("train" in invalid_paths and "train" not in split_images):
        hint = f" Labeled images in no split are in {format_list(unassigned_parents)}." if unassigned_parents else ""
        problem = f"has paths that match no labeled images: {format_list(declarations)}.{hint}"
        raise make_data_error(settings_file, problem, "Fix the paths.")
    message = f"Paths in {settings_file} match no images, so directory names define the splits"
    diagnostics.add_warning(message, declarations)


def _read_image_list(directory: DatasetDirectory, list_file: str, diagnostics: Diagnostics) -> set[str]:
    images = {line: directory.index.find_file(line, list_file) for line in read_lines(directory.get_path(list_file))}
    locations = (f"{list_file} ({line})" for line, image in images.items() if not image and not line.startswith("#"))
    diagnostics.add_warning("Listed images that were not found were skipped", locations)
    return {image for image in images.values() if image}


def _get_ancestors(file_names: Collection[str]) -> set[str]:
    split_paths = [name.split("/") for name in set(map(get_parent, file_names))]
    return {"/".join(path[:depth]) for path in split_paths for depth in range(1, len(path) + 1)}


def _list_images(directory: DatasetDirectory, image_directory: str, known_images: set[str]) -> set[str]:
    """Return the images below `image_directory`, except masks and visualizations of `known_images`."""
    image_files = {name for name in directory.images if name.startswith(f"{image_directory}/")}
    stems = set(map(get_stem, image_files & known_images))
    other_images = (name for name in image_files - known_images if get_stem(name) not in stems)
    subdirectories = {name: get_parent(name)[len(image_directory) :] for name in other_images}
    mask_names = {name for name, path in subdirectories.items() if stems and paths.has_mask_keyword(path)}
    return (image_files & known_images) | (subdirectories.keys() - mask_names)


def _resolve_path(path: str, base_path: str, settings_parent: str, known_paths: Collection[str]) -> str | None:
    """Return the longest match of `path`, relative to `base_path` or alone. Roboflow adds a spurious "../"."""
    variants = (path, path.removeprefix("../")) if base_path else ()
    candidates = [*(posixpath.normpath(posixpath.join(base_path, variant)) for variant in variants), path]
    matches = (_match_path(candidate, settings_parent, known_paths) for candidate in candidates)
    return max(filter(None, matches), key=len, default=None)


def _match_path(path: str, settings_parent: str, known_paths: Collection[str]) -> str | None:
    """Return the entry of `known_paths` that matches `path`, or None.

    The precedence is `path` relative to `settings_parent`, the longest suffix of `path`, then a unique entry that
    ends with `path`.
    """
    if (exact_path := posixpath.normpath(posixpath.join(settings_parent, path))) in known_paths:
        return exact_path
    path_suffix = "/" + casefold_name(path).lstrip("./").rstrip("/")
    suffix_matches = [name for name in known_paths if path_suffix.endswith(f"/{casefold_name(name)}")]
    extended_matches = [name for name in known_paths if f"/{casefold_name(name)}".endswith(path_suffix)]
    return max(suffix_matches, key=len, default=extended_matches[0] if len(extended_matches) == 1 else None)

"""Exclusion of unreviewed drafts from a dataset: label files that are unmodified since `predict` wrote them."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from tercel.data.diagnostics import Diagnostics
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.paths import get_parent, get_stem, is_image
from tercel.data.readers.mask_files import read_mask_values
from tercel.errors import DataError, format_count

UNREVIEWED = "Drafts that are unchanged since `predict` wrote them (--accept-drafts uses them), and their images,"
SUPERSEDED = "Unlabeled originals of images whose copies have reviewed drafts"

_MASK_DIRECTORIES = {"class_masks", "instance_masks"}
_LAYOUT_DIRECTORIES = {"images", "labels", *_MASK_DIRECTORIES}
_PER_IMAGE_SUFFIXES = (".txt", ".json", ".xml")
_LABELME_DRAFT = re.compile(
    rb'\{"version":"5\.5\.0","flags":\{\},"shapes":\[(\],"imagePath"|\{"label":.*?"description":"score )'
)
"""The start of `predict`'s LabelMe files. Labeling tools save them with other whitespace."""


@dataclass
class Drafts:
    """The drafts of one dataset that are not known to be reviewed."""

    excluded: set[str] = field(default_factory=set)
    """The excluded drafts whose images may still be in the dataset."""
    pseudo_labels: set[str] = field(default_factory=set)
    unverifiable: set[str] = field(default_factory=set)
    """The accepted drafts of output format version 1, whose review state is unknown."""

    def add_warnings(self, diagnostics: Diagnostics) -> None:
        pseudo_labels, legacy_names = sorted(self.pseudo_labels), sorted(self.unverifiable)
        diagnostics.add_warning("All labels are unreviewed predictions, used as pseudo-labels", pseudo_labels)
        diagnostics.add_warning("Drafts of format 1, which does not record the review state, were used", legacy_names)


def exclude_drafts(directory: DatasetDirectory) -> Drafts:
    """Exclude the unreviewed drafts from `directory`, before format detection.

    If there are no other labels, the drafts are used as pseudo-labels, and only empty drafts are excluded.
    """
    draft_names, legacy_names = _find_drafts(directory)
    if not draft_names and not legacy_names:
        return Drafts()
    copies = _find_duplicate_copies(directory)
    copy_keys = set(map(_get_pairing_key, copies))
    pseudo_labels = set(draft_names) if not copies and _has_only_drafts(directory, draft_names) else set()
    candidates = pseudo_labels | legacy_names
    used_names = {
        name for name in candidates if _get_pairing_key(name) not in copy_keys and not _is_empty_draft(directory, name)
    }
    skip_names = (draft_names | legacy_names) - used_names
    skip_keys = set(map(_get_pairing_key, skip_names))
    directory.exclude_files(skip_names | {name for name in copies if _get_pairing_key(name) in skip_keys}, UNREVIEWED)
    directory.exclude_files(_find_orphaned_class_lists(directory), UNREVIEWED)
    skip_names = {name for name in skip_names if _get_pairing_key(name) not in copy_keys}
    return Drafts(skip_names, pseudo_labels & used_names, legacy_names & used_names)


def exclude_draft_images(directory: DatasetDirectory, drafts: Drafts) -> None:
    """Exclude from `directory` the images whose only labels are `drafts.excluded`, for per-image label formats."""
    if not drafts.excluded and not directory.listing.roles:
        return
    label_files = directory.find_label_files(*_PER_IMAGE_SUFFIXES)
    labeled_keys, labeled_stems = set(map(_get_pairing_key, label_files)), set(map(get_stem, label_files))
    draft_keys = set(map(_get_pairing_key, drafts.excluded))
    draft_stems = set(map(get_stem, drafts.excluded)) - labeled_stems
    unlabeled = [name for name in directory.images if _get_pairing_key(name) not in labeled_keys]
    draft_images = {name for name in unlabeled if _get_pairing_key(name) in draft_keys or get_stem(name) in draft_stems}
    directory.exclude_files(draft_images, UNREVIEWED)
    duplicates = _find_duplicate_copies(directory)
    originals = {original for copy, original in duplicates.items() if _get_pairing_key(copy) in labeled_keys}
    directory.exclude_files(originals.intersection(unlabeled), SUPERSEDED)


def make_only_drafts_error(directory: DatasetDirectory) -> DataError | None:
    """Return the error for a `directory` without labels if unreviewed drafts were excluded from it, else None."""
    names = [name for name, reason in directory.skipped.items() if reason == UNREVIEWED]
    if not names:
        return None
    problem = f"Found no reviewed labels in {directory.root}: {format_count(len(names), 'file')} such as {names[0]}"
    message = f"{problem} are unchanged drafts from `predict`. Review and save them, or pass --accept-drafts."
    return DataError(message, parameter="data", value=directory.root)


def _get_pairing_key(name: str) -> str:
    """Return the key that pairs an image with its label files: `name` without layout directories and suffix."""
    return "/".join([*(part for part in name.split("/")[:-1] if part not in _LAYOUT_DIRECTORIES), get_stem(name)])


def _is_mask(name: str) -> bool:
    return is_image(name) and not _MASK_DIRECTORIES.isdisjoint(name.split("/"))


def _find_drafts(directory: DatasetDirectory) -> tuple[set[str], set[str]]:
    """Return the unmodified drafts in `directory`, and the legacy (format 1) drafts, which have no hashes."""
    roles = directory.listing.roles
    draft_names = {name for name, role in roles.items() if role == "draft"}
    if draft_names:  # an edit to either mask of an image marks both as reviewed
        edited_keys = {_get_pairing_key(name) for name in directory.images if _is_mask(name) and name not in roles}
        draft_names = {name for name in draft_names if not (_is_mask(name) and _get_pairing_key(name) in edited_keys)}
    # LabelMe drafts are also recognized without a manifest: copied individually, or of format 1.
    recorded_directories = set(map(get_parent, roles))
    json_names = (name for name in directory.other_files if name.endswith(".json"))
    unrecorded_names = (name for name in json_names if get_parent(name) not in recorded_directories)
    draft_names.update(name for name in unrecorded_names if _LABELME_DRAFT.match(directory.read_head(name)))
    names = directory.listing.format_1_names
    return draft_names, {name for name in names if _is_mask(name) or (name.endswith(".txt") and "labels/" in name)}


def _find_duplicate_copies(directory: DatasetDirectory) -> dict[str, str]:
    """Map each image that `predict` copied to its original, if `directory` also contains the original."""
    roles, format_1_names = directory.listing.roles, directory.listing.format_1_names
    copies, originals = defaultdict(list), {}
    for name in directory.images:
        if roles.get(name) == "copy" or (name in format_1_names and not _is_mask(name)):
            copies[name.rpartition("/")[2]].append(name)
    for name in directory.images:
        if (base_name := name.rpartition("/")[2]) in copies and name not in roles and name not in format_1_names:
            originals[base_name, hash(directory.read_head(name))] = name
    base_names = {base_name for base_name, _ in originals}
    keys = {name: (base, hash(directory.read_head(name))) for base in base_names for name in copies[base]}
    return {name: originals[key] for name, key in keys.items() if key in originals}


def _has_only_drafts(directory: DatasetDirectory, drafts: set[str]) -> bool:
    draft_keys = set(map(_get_pairing_key, drafts))
    other_files = (name for name in directory.other_files if name not in drafts and name not in directory.listing.roles)
    has_other_labels = any(name.endswith((".json", ".xml")) for name in other_files)
    return not has_other_labels and all(_get_pairing_key(name) in draft_keys for name in directory.images)


def _is_empty_draft(directory: DatasetDirectory, name: str) -> bool:
    if is_image(name):
        return not read_mask_values(directory.root / name)[0].any()
    content = directory.read_head(name)
    return not content.strip() or b'"shapes":[]' in content


def _find_orphaned_class_lists(directory: DatasetDirectory) -> set[str]:
    """Return the generated class list files in `directory` that have no label file in their directory tree."""
    class_lists = {name for name, role in directory.listing.roles.items() if role == "classes"}
    class_lists |= {name for name in directory.listing.format_1_names if name.endswith(("/data.yaml", "/classes.txt"))}
    label_files = [*set(directory.other_files) - class_lists, *filter(_is_mask, directory.images)]
    parent_parts = [parent.split("/") for parent in set(map(get_parent, label_files))]
    ancestors = {"/".join(parts[:depth]) for parts in parent_parts for depth in range(len(parts) + 1)}
    return {name for name in class_lists if get_parent(name) not in ancestors}

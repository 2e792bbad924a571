"""Detection of the masks in a directory of images, their pairing with images, and inference of their output type."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import cv2
import numpy as np
from numpy.typing import NDArray

from tercel.data.discovery.split_assignment import find_split_lists, split_list_line
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.file_index import FileIndex
from tercel.data.files.paths import casefold_name, get_parent, get_stem, has_mask_keyword, is_image, normalize_words
from tercel.data.readers.base import MaskPair
from tercel.data.readers.common import read_object_classes
from tercel.data.readers.mask_files import is_piecewise_constant, read_mask_samples
from tercel.data.readers.mask_layouts import find_native_pairs, replace_field_of_view_masks, split_numbered_masks
from tercel.tasks import MASKS, SEMANTIC, TASK_OUTPUTS, OutputType, Task
from tercel.utils.file_io import read_lines

GroupKey = tuple[str, str, str]
"""(parent directory, mask affix, file extension)."""

_MASK_AFFIX = re.compile(
    r"[_.\- ](masks?|seg(mentation)?|labels?|gt|anno(t|tation)?|inst(ances?)?|class(es)?|sem(antic)?|ids?|L|P|m)$"
    r"|^(masks?|labels?|seg|gt)[_-]",
    re.IGNORECASE,
)
_IMAGE_AFFIX = re.compile(r"[_.\- ](image|img|rgb|sat|raw)$|^(image|img)[_-]", re.IGNORECASE)
_PATH_KEYWORDS: dict[OutputType, re.Pattern[str]] = {
    MASKS: re.compile(r"(?<![a-z])(inst(ances?)?|objects?)(?![a-z])"),
    SEMANTIC: re.compile(r"(?<![a-z])(class(es)?|sem(antic)?s?|trimaps?)(?![a-z])"),
}
"""The output types that mask files can hold, each with the words that indicate it in a path."""
_SAMPLE_COUNT = 12


@dataclass
class MaskSet:
    """Masks of one output type."""

    pairs: list[MaskPair]
    output_type: OutputType | None
    """None if the masks are valid both as instance masks and as semantic masks."""
    additional_masks: dict[str, list[str]] = field(default_factory=dict)
    """Additional masks of the same image, keyed by the mask in `pairs`."""


_mask_sets: WeakKeyDictionary[DatasetDirectory, list[MaskSet]] = WeakKeyDictionary()


def find_mask_pairs(directory: DatasetDirectory, output_type: OutputType, task: Task | None) -> list[MaskPair]:
    """Return the pairs whose masks hold `output_type`. `task` overrides the inferred types if none matches it."""
    if directory not in _mask_sets:
        _mask_sets[directory] = _find_mask_sets(directory)
    mask_sets = _mask_sets[directory]
    required_types = _PATH_KEYWORDS.keys() & (TASK_OUTPUTS[task] if task else ())
    if required_types and not any(mask_set.output_type in required_types for mask_set in mask_sets):
        return [pair for mask_set in mask_sets for pair in mask_set.pairs] if output_type in required_types else []
    return [pair for mask_set in mask_sets if mask_set.output_type in (output_type, None) for pair in mask_set.pairs]


def get_additional_masks(directory: DatasetDirectory, mask: str) -> list[Path]:
    """Return the additional masks, such as NAME_mask_1, of a mask that `find_mask_pairs` returned."""
    mask_sets = _mask_sets.get(directory)
    return [*map(directory.get_path, mask_sets[0].additional_masks.get(mask, ()))] if mask_sets else []


def _find_mask_sets(directory: DatasetDirectory) -> list[MaskSet]:
    if directory.labels in directory.other_files and directory.labels not in find_split_lists(directory, True):
        return []
    if native_pairs := find_native_pairs(directory):
        return [MaskSet(pairs, SEMANTIC if name == "class" else MASKS) for name, pairs in native_pairs.items()]
    pairs, additional_masks = split_numbered_masks(directory, _read_listed_pairs(directory))
    if not pairs:
        pairs, additional_masks = split_numbered_masks(directory, _pair_by_name(directory))
        pairs = replace_field_of_view_masks(directory, pairs, additional_masks)
    pairs_by_type: dict[OutputType | None, list[MaskPair]] = defaultdict(list)
    for pair in pairs:
        pairs_by_type[_infer_type_from_path(*pair)].append(pair)
    output_types = {key: key or _infer_type_from_content(directory, group) for key, group in pairs_by_type.items()}
    return [MaskSet(group, output_types[key], additional_masks) for key, group in pairs_by_type.items()]


def _read_listed_pairs(directory: DatasetDirectory) -> list[MaskPair]:
    """Read the (image, mask) pairs from the list files in `directory`, whose lines are "IMAGE MASK"."""
    pairs: dict[str, str | None] = {}
    list_files = find_split_lists(directory, True)
    for name in [directory.input_file] if directory.input_file in list_files else list_files:
        for fields in map(split_list_line, read_lines(directory.get_path(name))):
            if len(fields) == 2 and all(map(is_image, fields)) and (mask := directory.index.find_file(fields[1], name)):
                image = directory.index.find_file(fields[0], name)
                pairs[mask] = image if image != mask else None
    return [(image, mask) for mask, image in pairs.items() if directory.is_in_label_scope(mask) or directory.input_file]


def _get_pairing_keys(file_name: str) -> list[str]:
    """Return the stem of `file_name`, the stem without a mask affix, and the stem without mask and image affixes."""
    stripped_stem = _MASK_AFFIX.sub("", get_stem(file_name), 1)
    keys = get_stem(file_name), stripped_stem, _IMAGE_AFFIX.sub("", stripped_stem)
    return [casefold_name(re.sub(r"\.(jpe?g|png|tiff?|bmp)$", "", key)) for key in keys]


def _pair_by_name(directory: DatasetDirectory) -> list[MaskPair]:
    stems = set(map(get_stem, directory.images))
    if len(stems) == len(directory.images) and not any(_MASK_AFFIX.search(key) for key in stems if not key.isdigit()):
        return []
    pairing_keys = {name: _get_pairing_keys(name) for name in directory.images}
    masks = _select_masks(directory, pairing_keys)
    images = sorted(pairing_keys.keys() - set(masks))
    # Index the images by their shortest keys too, so that `FileIndex` resolves duplicate keys.
    aliases = {f"{get_parent(name)}/{pairing_keys[name][2]}.jpg".lstrip("/"): name for name in images}
    image_index, alias_index = FileIndex(images), FileIndex(list(aliases))

    def find_image(mask: str) -> str | None:
        full_key, stripped_key, short_key = (f"{key}.jpg" for key in pairing_keys[mask])
        image = image_index.find_file(full_key, mask) or image_index.find_file(stripped_key, mask)
        return image or aliases.get(alias_index.find_file(short_key, mask) or "")

    return [(find_image(mask), mask) for mask in masks]


def _select_masks(directory: DatasetDirectory, keys: dict[str, list[str]]) -> list[str]:
    """Return the files that are masks.

    A file is a mask if its `GroupKey` group has a higher mask score than a group with common pairing `keys`.
    """
    groups: dict[GroupKey, list[str]] = defaultdict(list)
    groups_by_key: dict[str, set[GroupKey]] = defaultdict(set)
    for file_name, name_keys in keys.items():
        affix = _MASK_AFFIX.search(get_stem(file_name))
        group = get_parent(file_name), affix[0].lower() if affix else "", file_name.rpartition(".")[2].lower()
        groups[group].append(file_name)
        for key in name_keys:
            groups_by_key[key].add(group)
    candidates: dict[GroupKey, set[GroupKey]] = defaultdict(set)
    for group_set in {frozenset(group_set) for group_set in groups_by_key.values() if len(group_set) > 1}:
        for group in group_set:
            candidates[group] |= group_set
    scores = {group: _compute_mask_score(directory, group, groups[group]) for group in candidates}
    masks = []
    for group in sorted(candidates):
        candidate_scores = [scores[candidate] for candidate in candidates[group]]
        # Piecewise-constant color alone (score 2) is sufficient only if no candidate also has a mask keyword.
        if scores[group] > min(candidate_scores) and scores[group] >= (3 if max(candidate_scores) >= 4 else 2):
            masks += groups[group]
    return masks


def _compute_mask_score(directory: DatasetDirectory, group: GroupKey, file_names: list[str]) -> int:
    """Score a `group`: 2 for piecewise-constant content, plus 1 if it is single-channel and 2 for a mask keyword."""
    parent, affix, extension = group
    path_parts = normalize_words(parent).split("/")
    keyword_parts = [part for part in path_parts if has_mask_keyword(part) or re.search("image|img|photo", part)]
    last_part = "".join(keyword_parts[-1:])
    has_mask_name = bool(affix) or "mask" in last_part or (has_mask_keyword(last_part) and "image" not in last_part)
    if extension.startswith("j") and not has_mask_name:
        return 0
    samples = read_mask_samples(directory, file_names[:3])
    if not samples:
        return 2 * has_mask_name
    if 2 * sum(is_piecewise_constant(values) for values, _ in samples) <= len(samples):
        return 0
    return 2 + 2 * has_mask_name + (not any(properties["is_color"] for _, properties in samples))


def _infer_type_from_path(image: str | None, mask: str) -> OutputType | None:
    """Return the output type that the path of `mask` indicates, ignoring components that are also in `image`."""
    affix = _MASK_AFFIX.search(get_stem(mask))
    parts = [part for part in get_parent(mask).split("/") if part not in get_parent(image or "").split("/")]
    for part in reversed([*parts, affix[0] if affix else ""]):
        for output_type, keywords in _PATH_KEYWORDS.items():
            if keywords.search(normalize_words(part)):
                return output_type
    return None


def _infer_type_from_content(directory: DatasetDirectory, pairs: list[MaskPair]) -> OutputType | None:
    """Return the output type of the masks in `pairs`, or None if it is ambiguous.

    Instance masks have background 0 and mostly connected objects 1, 2, 3, ..., whose count varies between images.
    """
    has_class_table = directory.find_by_name("labelmap.txt", "_classes.csv", "class_dict.csv")
    if has_class_table or len(read_object_classes(directory)[0]) > 1:
        return SEMANTIC
    samples = read_mask_samples(directory, [mask for _, mask in pairs[:: max(len(pairs) // (2 * _SAMPLE_COUNT), 1)]])
    page_counts = {properties["page_count"] for _, properties in samples}
    if max(page_counts, default=1) > 1:  # one page per class or per instance
        return SEMANTIC if len(page_counts) == 1 else MASKS
    id_counts, has_consecutive_ids, is_connected = [], [], []
    for values, properties in samples:
        ids = [value for value in np.unique(values).tolist() if value not in (0, 255)]
        id_counts.append(len(ids))
        has_consecutive_ids.append(not properties["is_color"] and ids == list(range(1, len(ids) + 1)))
        for value in ids[:8]:
            areas = cv2.connectedComponentsWithStats((values == value).view(np.uint8))[2][1:, cv2.CC_STAT_AREA]
            is_connected.append(areas.max() >= 0.9 * areas.sum())
    if not is_connected or np.mean(is_connected) < 0.75 or max(id_counts) < 2:
        return SEMANTIC
    if any(values.max() > 255 and not properties["is_color"] for values, properties in samples):
        return MASKS
    if np.mean(has_consecutive_ids) < 0.85 or np.mean([_has_nonzero_background(values) for values, _ in samples]) > 0.5:
        return SEMANTIC
    return MASKS if max(id_counts) > 2 and len(set(id_counts)) > 1 else None


def _has_nonzero_background(values: NDArray[Any]) -> bool:
    """Return whether one value other than 0 and void covers most of the border of `values`, as in a trimap."""
    border = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    unique_values, counts = np.unique(border, return_counts=True)
    return bool(unique_values[counts.argmax()] not in (0, 255) and 2 * counts.max() > len(border))

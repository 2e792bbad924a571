"""Mask layouts that are not paired by stem alone: Tercel's output, numbered masks and field-of-view masks."""

import re
from collections import defaultdict

import cv2
import numpy as np

from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.file_index import FileIndex
from tercel.data.files.paths import casefold_name, get_parent, get_stem
from tercel.data.readers.base import MaskPair, make_data_error
from tercel.data.readers.mask_files import is_piecewise_constant, read_mask_samples
from tercel.errors import format_list

_NATIVE_MASK = re.compile(r"(.*?/|)(class|instance)_masks/(.+)\.png", re.DOTALL)
_NUMBERED_MASK = re.compile(r"(.+[_.\- ](?:mask|seg|segmentation|label|gt))[_.\- ]?\(?\d{1,3}\)?", re.IGNORECASE)
_SAMPLE_COUNT = 8
_MIN_FOV_AREA_FRACTION = 0.4
_MIN_FOV_IOU = 0.8


def find_native_pairs(directory: DatasetDirectory) -> dict[str, list[MaskPair]]:
    """Return the "class" and "instance" pairs if every image is in the layout that `convert` and `predict` write.

    In that layout, images/NAME.* pairs with class_masks/NAME.png and instance_masks/NAME.png, for any NAME.
    """
    mask_names = (name for name in directory.images if "_masks/" in name)
    matches = {name: match for name in mask_names if (match := _NATIVE_MASK.fullmatch(name))}
    image_directories = tuple({f"{match[1]}images/" for match in matches.values()})
    if not matches or not all(name in matches or name.startswith(image_directories) for name in directory.images):
        return {}
    images = {name.rpartition(".")[0]: name for name in directory.images if name not in matches}
    pairs: dict[str, list[MaskPair]] = defaultdict(list)
    for mask, match in matches.items():
        if (image := images.get(f"{match[1]}images/{match[3]}")) is None:
            return {}
        if directory.is_in_label_scope(mask):
            pairs[match[2]].append((image, mask))
    return pairs


def split_numbered_masks(
    directory: DatasetDirectory, pairs: list[MaskPair]
) -> tuple[list[MaskPair], dict[str, list[str]]]:
    """Return `pairs` without numbered masks such as NAME_mask_1, and those masks keyed by their NAME_mask."""
    mask_by_stem = {(get_parent(mask), get_stem(mask)): mask for image, mask in pairs if image}
    paired_names = {name for pair in pairs if pair[0] for name in pair}
    additional_masks = defaultdict(list)
    for name in directory.images if mask_by_stem else ():
        match = None if name in paired_names else _NUMBERED_MASK.fullmatch(get_stem(name))
        if match and (primary_mask := mask_by_stem.get((get_parent(name), match[1]))):
            additional_masks[primary_mask].append(name)
    merged_names = {name for names in additional_masks.values() for name in names}
    return [pair for pair in pairs if pair[1] not in merged_names], dict(additional_masks)


def replace_field_of_view_masks(
    directory: DatasetDirectory, pairs: list[MaskPair], additional_masks: dict[str, list[str]]
) -> list[MaskPair]:
    """Return the pairs that `directory.labels` selects, or else those that are not field-of-view masks.

    Field-of-view masks, as in DRIVE, are recognized by content, and are skipped only if the images have other masks.
    """
    if directory.labels:
        selected_pairs = [pair for pair in pairs if directory.is_in_label_scope(pair[1])]
        return selected_pairs or _pair_by_prefix(pairs, _find_unpaired_masks(directory, pairs))
    groups = defaultdict(list)
    for image, mask in pairs:
        groups[get_parent(mask), get_stem(mask).removeprefix(get_stem(image or mask))].append((image, mask))
    merged_names = {name for names in additional_masks.values() for name in names}
    unpaired_masks = [name for name in _find_unpaired_masks(directory, pairs) if name not in merged_names]
    if not unpaired_masks and len({image for image, _ in pairs}) == len(pairs):
        return pairs
    fov_pairs = {pair for group in groups.values() if _is_field_of_view(directory, group) for pair in group}
    if not fov_pairs:
        return pairs
    label_pairs = [pair for pair in pairs if pair not in fov_pairs]
    label_pairs += _pair_by_prefix(list(fov_pairs), unpaired_masks)
    fov_masks = sorted(mask for _, mask in fov_pairs)
    labeled_images = {image for image, _ in label_pairs if image}
    labeled_directories = set(map(get_parent, labeled_images))  # a test split may have no labels
    fov_images = {image for image, _ in fov_pairs if image and get_parent(image) in labeled_directories}
    if 2 * len(fov_images & labeled_images) > len(fov_images):
        directory.mark_skipped(fov_masks, "Field-of-view masks (--labels DIRECTORY reads them as labels)")
        return label_pairs
    if directories := sorted(set(map(get_parent, unpaired_masks)) - set(map(get_parent, fov_masks))):
        problem = "and its sibling files cover the same region in every image, like field-of-view masks; the masks in"
        remedy = "Select a directory with --labels, and name each mask after its image."
        raise make_data_error(fov_masks[0], f"{problem} {format_list(directories)} match no image by name.", remedy)
    return pairs


def _find_unpaired_masks(directory: DatasetDirectory, pairs: list[MaskPair]) -> list[str]:
    """Return the images that are not in `pairs` and whose group (directory and extension) has mask-like content."""
    paired_names = {name for pair in pairs for name in pair}
    groups = defaultdict(list)
    for name in directory.images if pairs else ():
        is_candidate = name not in paired_names and directory.is_in_label_scope(name)
        if is_candidate and not name.lower().endswith((".jpg", ".jpeg")):
            groups[get_parent(name), name.rpartition(".")[2]].append(name)
    masks = []
    for names in groups.values():
        samples = read_mask_samples(directory, names[:3])
        masks += names if samples and all(is_piecewise_constant(values) for values, _ in samples) else []
    return masks


def _is_field_of_view(directory: DatasetDirectory, pairs: list[MaskPair]) -> bool:
    """Return whether the masks of `pairs` are binary and mark nearly the same large region around the image center."""
    mask_files = [mask for _, mask in pairs[:: max(len(pairs) // _SAMPLE_COUNT, 1)]]
    samples = [values for values, _ in read_mask_samples(directory, mask_files)]
    if len(samples) < 2 or any(len(np.unique(values)) > 2 for values in samples):
        return False
    regions = np.array([cv2.resize((values > 0).view(np.uint8), (64, 64)) for values in samples], bool)
    intersection = np.asarray(regions.all(0))
    min_area = max(_MIN_FOV_AREA_FRACTION, _MIN_FOV_IOU * regions.any(0).mean())
    return bool(intersection[32, 32] and intersection.mean() >= min_area)


def _pair_by_prefix(pairs: list[MaskPair], masks: list[str]) -> list[MaskPair]:
    """Pair `masks` with the images of `pairs` by their longest common prefix: 21_manual1 with 21_training."""
    aliases = defaultdict(set)
    for image in {image for image, _ in pairs if image}:
        for prefix in _list_prefixes(image):
            aliases[f"{get_parent(image)}/{prefix}.jpg".lstrip("/")].add(image)
    alias_index = FileIndex([alias for alias, images in aliases.items() if len(images) == 1])
    matched_pairs: list[MaskPair] = []
    for mask in masks:
        if alias := next(
            filter(None, (alias_index.find_file(f"{prefix}.jpg", mask) for prefix in _list_prefixes(mask))), None
        ):
            matched_pairs.append((next(iter(aliases[alias])), mask))
    return matched_pairs


def _list_prefixes(file_name: str) -> list[str]:
    """Return the stem of `file_name` and its prefixes that end at a separator, longest first."""
    stem = casefold_name(get_stem(file_name))
    return [stem, *(stem[: match.start()] for match in reversed([*re.finditer(r"(?<=.)[_.\- ]", stem)]))]

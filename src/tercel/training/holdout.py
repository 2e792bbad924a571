"""Selection of held-out validation images, for a dataset without a validation split."""

from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from tercel.data.deduplication.fingerprint import COPY_DISTANCE, NEAR_DISTANCE, SIGNATURE_BYTES, Indices
from tercel.data.deduplication.grouping import build_group_hierarchy, sort_by_name
from tercel.data.deduplication.provenance import Provenance
from tercel.data.imaging.image_io import compute_digest
from tercel.data.split import Split
from tercel.errors import format_count
from tercel.runs.directory import HELD_OUT
from tercel.utils.console import log
from tercel.utils.file_io import read_json

VAL_FRACTION = 0.15

Mask = NDArray[np.bool_]


class HeldOut(msgspec.Struct):
    """The content of held_out.json."""

    names: list[str]
    keys: list[str]
    """File digests. They are the only record of the validation images in a run of format 1."""

    @classmethod
    def from_run(cls, run_path: Path) -> "HeldOut | None":
        return read_json(run_path / HELD_OUT, cls) if (run_path / HELD_OUT).is_file() else None

    @classmethod
    def from_split(cls, split: Split) -> "HeldOut":
        return cls([record.name for record in split.records], _get_file_digests(split))

    def find_images(self, split: Split) -> Mask | None:
        """Return the mask of the held-out files in `split`, or None if fewer than 80% of `keys` are present."""
        keys = set(self.keys)
        mask = np.array([key in keys for key in _get_file_digests(split)], bool)
        return mask if mask.sum() >= 0.8 * len(keys) else None


def _get_file_digests(split: Split) -> list[str]:
    return [(record.digest or b"").hex() for record in split.records]


def find_held_out_images(split: Split, provenance: Provenance | None, directory: Path | None) -> Mask | None:
    """Return the mask of a model's validation images in `split`, from `provenance` or else the run `directory`."""
    if provenance:
        return provenance.find_val_images(split.records)
    held_out = HeldOut.from_run(directory) if directory else None
    return held_out.find_images(split) if held_out else None


def select_val_images(split: Split, seed: int, parent: Provenance | None = None) -> Mask:
    """Return a mask of about `VAL_FRACTION` of `split`, in entire groups of near-duplicates. It may be empty.

    The training images of `parent`, the provenance of the initial weights, are excluded, and its validation images
    are preferred. Groups are ranked by a seeded hash of their content, so added images rarely move a group.
    """
    parent = parent or Provenance()
    hierarchy, distances = build_group_hierarchy(split.records), parent.measure_train_distances(split.records)
    was_val = parent.find_val_images(split.records)
    was_val = np.zeros(len(split), bool) if was_val is None else was_val
    is_trained = (distances <= COPY_DISTANCE) & ~was_val
    target_count = max(round(VAL_FRACTION * len(split)), 1)
    groups = hierarchy[0]
    is_eligible = ~np.isin(groups, groups[distances <= NEAR_DISTANCE])
    mask = _select_groups(_rank_groups(split, groups, is_eligible, was_val, seed), groups, target_count)
    if 3 * mask.sum() >= min(target_count, (~is_trained).sum()) and mask.any():
        if (group_count := len(np.unique(groups))) < len(split):
            groups_text = f"{format_count(group_count, 'group')} of near-duplicates or consecutive video frames"
            log.info(f"The {len(split):,} images form {groups_text}. No group spans two splits.")
        return mask
    name_order = sort_by_name(split.records)
    indices = name_order[~is_trained[name_order]][-target_count:]
    mask = _expand_block(indices, hierarchy, target_count) & ~is_trained
    if mask.any():
        log.warning(
            "Too few groups of images are independent of the rest, as with the frames of one video, so a contiguous "
            f"block is held out: {split.records[indices[0]].name} to {split.records[indices[-1]].name}. Its score "
            "measures this scene only; to measure new scenes, add a validation split of other recordings."
        )
    return mask


def _rank_groups(split: Split, groups: Indices, is_eligible: Mask, is_preferred: Mask, seed: int) -> list[int]:
    """Return the group ids selected by `is_eligible`: `is_preferred` first, then by a hash of `seed` and pixels."""
    signatures: dict[int, bytes] = {}
    for index in np.flatnonzero(is_eligible).tolist():
        signature, group = split.records[index].fingerprint[:SIGNATURE_BYTES], int(groups[index])
        signatures[group] = min(signatures.get(group, signature), signature)
    preferred_ids = set(groups[is_preferred].tolist())
    digests = {group: compute_digest(f"{seed} ".encode() + key) for group, key in signatures.items()}
    return sorted(signatures, key=lambda group: (group not in preferred_ids, digests[group]))


def _select_groups(ranking: list[int], groups: Indices, target_count: int) -> Mask:
    """Select each group of `ranking` that brings the image count closer to `target_count`, up to half of all images."""
    group_sizes = np.bincount(groups).tolist()
    selected_ids, oversized_ids, count = [], [], 0
    for group in ranking:
        if group_sizes[group] < 2 * (target_count - count) and 2 * (count + group_sizes[group]) <= len(groups):
            selected_ids.append(group)
            count += group_sizes[group]
        else:
            oversized_ids.append(group)
    if oversized_ids and 2 * count < target_count:
        smallest_group_id = min(oversized_ids, key=group_sizes.__getitem__)
        if 2 * (count + group_sizes[smallest_group_id]) <= len(groups):
            selected_ids.append(smallest_group_id)
    return np.isin(groups, selected_ids)


def _expand_block(block: Indices, hierarchy: list[Indices], target_count: int) -> Mask:
    """Expand `block` to entire groups, at the coarsest level of `hierarchy` that keeps it near `target_count`."""
    for groups in hierarchy:
        mask = np.isin(groups, groups[block])
        if mask.sum() <= 2 * target_count and not mask.all():
            return mask
    return mask & ~mask.all()

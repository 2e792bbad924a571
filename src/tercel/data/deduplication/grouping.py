"""Groups of images that must stay in one split: duplicates, augmented copies and the frames of a video."""

import re
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tercel.data.annotations import ImageRecord
from tercel.data.deduplication import fingerprint
from tercel.data.deduplication.fingerprint import SIGNATURE_BYTES, Hashes, Indices, compute_distances, stack_hashes
from tercel.data.deduplication.registration import find_aligned_pairs
from tercel.data.files.paths import get_stem

_ROBOFLOW_SOURCE = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{16,}")
_VIDEO_SOURCE = re.compile(r"(.+[._](?:mp4|mov|avi|mkv|webm))[-_/#]", re.IGNORECASE)
_MAX_ROBOFLOW_COPIES = 50
"""The maximum group size per source name. A larger group indicates a generic name, such as image.jpg."""


def group_images(records: Sequence[ImageRecord]) -> Indices:
    """Return the (N,) duplicate group ids of `records`. A group's id is the index of its first image."""
    return build_group_hierarchy(records)[0]


def build_group_hierarchy(records: Sequence[ImageRecord]) -> list[Indices]:
    """Return the (N,) group ids of `records` at five levels, from the coarsest to the finest.

    From the finest, the levels link identical pixels, Roboflow's copies of one upload, copies by content, consecutive
    video frames, and all other near-duplicates, cropped and rotated copies included.
    """
    indices, hashes = np.arange(len(records)), stack_hashes(record.fingerprint for record in records)
    identical_ids = _group_by_key(record.fingerprint[:SIGNATURE_BYTES] for record in records)
    upload_ids = _group_by_name(records, _ROBOFLOW_SOURCE)
    upload_ids = np.where(np.bincount(upload_ids)[upload_ids] <= _MAX_ROBOFLOW_COPIES, upload_ids, indices)
    name_ids = copy_ids = similar_ids = _merge_groups(identical_ids, indices, upload_ids)
    for indices1, indices2, distances in fingerprint.find_similar_pairs(hashes, hashes):
        is_copy = distances <= fingerprint.COPY_DISTANCE
        copy_ids, similar_ids = (
            _merge_groups(copy_ids, indices1[is_copy], indices2[is_copy]),
            _merge_groups(similar_ids, indices1, indices2),
        )
    order = sort_by_name(records)
    is_linked = _link_consecutive_frames(hashes[order])
    clip_ids = _merge_groups(copy_ids, order[:-1][is_linked], order[1:][is_linked])
    clip_ids = _merge_groups(clip_ids, indices, _group_by_name(records, _VIDEO_SOURCE))
    similar_ids = _merge_groups(clip_ids, indices, similar_ids)
    aligned_pairs = list(find_aligned_pairs([records[index].fingerprint for index in order], similar_ids[order]))
    similar_ids = _merge_groups(similar_ids, *order[np.array(aligned_pairs, np.int64).reshape(-1, 2).T])
    return [similar_ids, clip_ids, copy_ids, name_ids, identical_ids]


def is_copy_of(records: Sequence[ImageRecord], originals: Sequence[ImageRecord]) -> bool:
    """Return whether each of `records` is a pixel-identical or same-stem re-encoded copy of one of `originals`.

    Similarity alone is not enough: with a fixed camera, the entire validation split can resemble the training images.
    """
    signatures = {original.fingerprint[:SIGNATURE_BYTES] for original in originals}
    by_stem = {get_stem(original.name): original.fingerprint for original in originals}

    def is_copy(record: ImageRecord) -> bool:
        if record.fingerprint[:SIGNATURE_BYTES] in signatures:
            return True
        reference = by_stem.get(get_stem(record.name))
        return bool(reference and compute_distances(*stack_hashes([record.fingerprint, reference])[:, None])[0] <= 8)

    return all(map(is_copy, records))


def sort_by_name(records: Sequence[ImageRecord]) -> Indices:
    """Return the indices of `records` in natural order, in which frame9 precedes frame10."""
    sort_keys = [re.sub(r"\d+", lambda match: match[0].zfill(20), record.name) for record in records]
    return np.array(sorted(range(len(sort_keys)), key=sort_keys.__getitem__), np.int64)


def _link_consecutive_frames(hashes: Hashes) -> NDArray[np.bool_]:
    """Return the (N - 1,) mask of the consecutive pairs of `hashes` that belong to the same video clip.

    Only N pairs are tested, so the thresholds can exceed `NEAR_DISTANCE`. They are relative to the distance of
    images that are far apart in the order, so that a set of similar images is not merged into one clip. The rolling
    median links sparsely sampled frames, whose single pairs are inconclusive, and still detects scene cuts.
    """
    distances = compute_distances(hashes[:-1], hashes[1:])
    if not len(distances):
        return np.zeros(0, bool)
    baseline = np.median(compute_distances(hashes, np.roll(hashes, len(hashes) // 2, axis=0)))
    rolling_median = np.median(sliding_window_view(np.pad(distances, 4, "symmetric"), 9), axis=1)
    return (distances <= baseline - 44) | ((rolling_median <= baseline - 18) & (distances <= rolling_median + 32))


def _group_by_name(records: Sequence[ImageRecord], pattern: re.Pattern[str]) -> Indices:
    matches = (pattern.match(record.name) for record in records)
    return _group_by_key(match[1] if match else index for index, match in enumerate(matches))


def _group_by_key(keys: Iterable[Hashable]) -> Indices:
    first_indices: dict[Hashable, int] = {}
    return np.array([first_indices.setdefault(key, index) for index, key in enumerate(keys)], np.int64)


def _merge_groups(groups: Indices, indices1: Indices, indices2: Indices) -> Indices:
    """Merge the `groups` of each image pair in `indices1` and `indices2`, using union-find with pointer jumping."""
    while (is_disjoint := groups[indices1] != groups[indices2]).any():
        indices1, indices2 = indices1[is_disjoint], indices2[is_disjoint]
        roots, groups = np.sort([groups[indices1], groups[indices2]], axis=0), groups.copy()
        np.minimum.at(groups, roots[1], roots[0])
        while ((parents := groups[groups]) != groups).any():
            groups = parents
    return groups

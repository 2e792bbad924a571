"""Detection of cropped, shifted and slightly rotated copies, whose hashes differ, by thumbnail registration."""

from collections.abc import Iterator

import cv2
import numpy as np
from numpy.typing import NDArray

from tercel.data.deduplication.fingerprint import SIGNATURE_BYTES, THUMBNAIL_SIZE, Indices

_MAX_UNBLOCKED_COUNT, _BLOCK_SIZE, _BLOCK_OVERLAP, _CANDIDATE_COUNT = 4096, 48, 8, 2
_MIN_CORRELATION, _MIN_OVERLAP, _MIN_AGREEMENT = 0.6, 0.6, 0.85
_CENTER = ((THUMBNAIL_SIZE - 1) / 2,) * 2
_INITIAL_WARPS = [cv2.getRotationMatrix2D(_CENTER, angle, 1).astype(np.float32) for angle in (0, -12, 12)]
_CRITERIA = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 2e-3
_WARP_FLAGS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP

Image = NDArray[np.float32]


def find_aligned_pairs(fingerprints: list[bytes], groups: Indices) -> Iterator[tuple[int, int]]:
    """Yield index pairs of images in different `groups` that match after an affine warp.

    Each image is aligned with its `_CANDIDATE_COUNT` most similar images only. To keep the time linear, beyond
    `_MAX_UNBLOCKED_COUNT` images, candidates are chosen within blocks of `_BLOCK_SIZE` consecutive `fingerprints`.
    """
    image_count = len(fingerprints)
    step = max(image_count, 1) if image_count <= _MAX_UNBLOCKED_COUNT else _BLOCK_SIZE - _BLOCK_OVERLAP
    for start in range(0, image_count, step):
        block = slice(start, start + step + _BLOCK_OVERLAP)
        content = b"".join(fingerprint[SIGNATURE_BYTES:] for fingerprint in fingerprints[block])
        thumbnails = np.frombuffer(content, np.uint8).reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE).astype(np.float32)
        for index1, index2, orientation, warp in _find_candidates(thumbnails, groups[block]):
            if _is_match_after_alignment(_apply_orientation(thumbnails[index1], orientation), thumbnails[index2], warp):
                yield start + index1, start + index2


def _apply_orientation(images: Image, orientation: int) -> Image:
    images = images.swapaxes(-1, -2) if orientation & 4 else images
    return np.ascontiguousarray(images[..., :: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1])


def _compute_descriptors(thumbnails: Image) -> Image:
    """Return (N, 8, 8) unit-norm descriptors: the band-passed centers of `thumbnails`, without rotation padding."""
    block_means = thumbnails[:, 4:28, 4:28].reshape(-1, 8, 3, 8, 3).mean((2, 4))
    blur_matrix = np.exp(-np.square(np.subtract.outer(np.arange(8), np.arange(8)), dtype=np.float32) / 12)
    blur_matrix /= blur_matrix.sum(1, keepdims=True)
    high_pass = block_means - blur_matrix @ block_means @ blur_matrix.T
    high_pass = np.sign(high_pass) * np.sqrt(np.abs(high_pass))
    return high_pass / (np.linalg.norm(high_pass, axis=(1, 2), keepdims=True) + 1e-3)


def _find_candidates(thumbnails: Image, groups: Indices) -> Iterator[tuple[int, int, int, Image]]:
    """Yield (index1, index2, orientation of image 1, initial warp of image 2) for similar pairs of `thumbnails`."""
    image_count, size = len(thumbnails), (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    warped_thumbnails = [
        cv2.warpAffine(thumbnail, warp, size, flags=_WARP_FLAGS) for thumbnail in thumbnails for warp in _INITIAL_WARPS
    ]
    references = _compute_descriptors(np.array(warped_thumbnails)).reshape(-1, 64)
    descriptors = _compute_descriptors(thumbnails)
    queries = np.stack([_apply_orientation(descriptors, orientation).reshape(-1, 64) for orientation in range(8)], 1)
    visited_pairs = set()
    for first_index in range(image_count):
        correlations = queries[first_index] @ references.T
        best_correlations = correlations.max(0)
        best_correlations[(groups == groups[first_index]).repeat(len(_INITIAL_WARPS))] = 0
        for _ in range(_CANDIDATE_COUNT):
            if best_correlations[column := int(best_correlations.argmax())] < _MIN_CORRELATION:
                break
            second_index, warp_index = divmod(column, len(_INITIAL_WARPS))
            best_correlations.reshape(image_count, -1)[second_index] = 0
            if (second_index, first_index) not in visited_pairs:
                visited_pairs.add((first_index, second_index))
                yield first_index, second_index, int(correlations[:, column].argmax()), _INITIAL_WARPS[warp_index]


def _is_match_after_alignment(image1: Image, image2: Image, initial_warp: Image) -> bool:
    """Return whether the band-passed signs of `image1` and `image2` match after alignment from `initial_warp`."""
    mask1, mask2 = _make_content_mask(image1), _make_content_mask(image2)
    image1, image2 = _remove_low_frequencies(image1, mask1), _remove_low_frequencies(image2, mask2)
    try:
        _, warp = cv2.findTransformECC(image1, image2, initial_warp.copy(), cv2.MOTION_AFFINE, _CRITERIA, None, 3)
    except cv2.error:  # no convergence
        return False
    overlap = cv2.warpAffine(mask2, warp, image2.shape, flags=_WARP_FLAGS) * mask1 > 0.99
    aligned_image = cv2.warpAffine(image2, warp, image2.shape, flags=_WARP_FLAGS)
    return bool(overlap.mean() >= _MIN_OVERLAP and (image1 * aligned_image > 0)[overlap].mean() >= _MIN_AGREEMENT)


def _make_content_mask(image: Image) -> Image:
    """Return a mask that is 0 on and adjacent to the black pixels of `image` (rotation padding), and 1 elsewhere."""
    return cv2.erode((image > 0).astype(np.float32), np.ones((3, 3), np.uint8))


def _remove_low_frequencies(image: Image, mask: Image) -> Image:
    fine_blur, coarse_blur = (
        cv2.GaussianBlur(image * mask, (0, 0), sigma) / (cv2.GaussianBlur(mask, (0, 0), sigma) + 1e-6)
        for sigma in (0.7, 2)
    )
    band_pass = (fine_blur - coarse_blur) * mask
    contrast_scale = float(np.abs(band_pass).mean()) + 1e-3
    return np.where(np.abs(band_pass) < 0.02, 0, np.tanh(band_pass / contrast_scale))

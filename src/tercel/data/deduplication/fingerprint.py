"""Perceptual fingerprints of decoded images, and a linear-time search for similar ones.

A fingerprint is a signature followed by a grayscale thumbnail. The signature, which is all that weights files store, is
a 256-bit hash (the signs of the 16×16 lowest-frequency DCT coefficients) and a CRC-32 of the pixels. Flips and 90°
rotations permute and invert the bits of the hash, so the search derives all eight orientations from one hash.
"""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

FINGERPRINT_VERSION = 2
"""Part of the key of cached fingerprints. The signature is part of the file format and must not change."""
HASH_BITS, HASH_BYTES, SIGNATURE_BYTES, THUMBNAIL_SIZE = 256, 32, 36, 32
IDENTICAL = -1
"""The distance of images with the same decoded pixels."""
COPY_DISTANCE = 28
"""The maximum Hamming distance of a re-encoded, resized, flipped, blurred or recolored copy."""
NEAR_DISTANCE = 48
"""The maximum Hamming distance of a near-duplicate, such as a nearby video frame. Unrelated images exceed 80."""
_SPARSE_DISTANCE = 20
"""The maximum Hamming distance of similar sparse images: small objects on a uniform background."""
_TABLE_COUNT, _KEY_BITS, _WINDOW, _CHUNK_SIZE, _MAX_COARSE_DISTANCE = 16, 24, 16, 1 << 15, 16
_BIT_ORDER = np.argsort(np.indices((16, 16)).max(0).ravel() >= 8, kind="stable")
"""Moves the 8×8 lowest frequencies into the first 64-bit word, the coarse hash. Bit 0 (DC) flags a sparse image."""

Hashes = NDArray[np.uint64]
"""(N, 4) 256-bit hashes."""
Indices = NDArray[np.int64]


def compute_fingerprint(pixels: NDArray[Any]) -> bytes:
    """Return the fingerprint of upright (H, W) or (H, W, C) `pixels` of any numeric dtype."""
    checksum = zlib.crc32(np.ascontiguousarray(pixels).data, pixels.shape[1]).to_bytes(4)
    gray = _resize_to_gray(pixels)
    deviations = gray - np.median(gray)
    coefficients = cv2.dct(deviations)[:16, :16]
    # Coefficients that are zero up to rounding get pseudo-random bits, so flat or symmetric images do not match.
    random_bits = np.unpackbits(np.frombuffer(hashlib.shake_128(checksum).digest(HASH_BYTES), np.uint8))
    bits = np.where(np.abs(coefficients).ravel() > 2e-5, coefficients.ravel() > 0, random_bits)
    energies = np.sort(np.square(deviations), axis=None)
    bits[0] = energies[-len(energies) // 8 :].sum() > 0.8 * energies.sum()
    thumbnail = cv2.resize(gray, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
    thumbnail = cv2.normalize(thumbnail, thumbnail, 0, 255, cv2.NORM_MINMAX).round().astype(np.uint8)
    return np.packbits(bits[_BIT_ORDER]).tobytes() + checksum + thumbnail.tobytes()


def _resize_to_gray(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """Return the 64×64 mean of the first three channels of `pixels`, scaled to a maximum magnitude of 1."""
    pixels = np.atleast_3d(pixels)[..., :3]
    if pixels.dtype != np.uint8:
        stride = max(min(pixels.shape[:2]) // 512, 1)
        pixels = np.nan_to_num(pixels[::stride, ::stride].astype(np.float32), posinf=0, neginf=0).clip(-1e30, 1e30)
    if (side := min(min(pixels.shape[:2]) // 256 * 256, 512)) > 0:  # INTER_AREA is much faster for an integer ratio
        pixels = cv2.resize(pixels, (side, side), interpolation=cv2.INTER_LINEAR)
    channels = np.atleast_3d(cv2.resize(pixels, (64, 64), interpolation=cv2.INTER_AREA))
    gray = channels @ np.ones(channels.shape[2], np.float32)
    return gray / (np.abs(gray).max() or np.float32(1))


def stack_hashes(fingerprints: Iterable[bytes]) -> Hashes:
    """Return the hashes of `fingerprints`, which may also be signatures."""
    content = b"".join(fingerprint[:HASH_BYTES] for fingerprint in fingerprints)
    return np.frombuffer(content, np.uint64).reshape(-1, 4)


def compute_distances(hashes1: Hashes, hashes2: Hashes) -> Indices:
    """Return the (N,) Hamming distances between corresponding rows of `hashes1` and `hashes2`."""
    return np.bitwise_count(hashes1 ^ hashes2).sum(1, dtype=np.int64)


def orient_hashes(hashes: Hashes) -> Hashes:
    """Return `hashes` in all 8 orientations, (8, N, 4). Orientation bits 0, 1, 2 mean flip x, flip y, transpose."""
    bits = np.unpackbits(hashes.view(np.uint8), axis=1)
    rows, columns = np.divmod(_BIT_ORDER, 16)
    transposed = np.packbits(bits.take(np.argsort(_BIT_ORDER)[columns * 16 + rows], axis=1), axis=1).view(np.uint64)
    flip_x, flip_y = (np.packbits(frequency % 2).view(np.uint64) for frequency in (columns, rows))
    flip_masks = flip_x ^ flip_x, flip_x, flip_y, flip_x ^ flip_y
    return np.stack([source ^ mask for source in (hashes, transposed) for mask in flip_masks])


def find_similar_pairs(queries: Hashes, references: Hashes) -> Iterator[tuple[Indices, Indices, Indices]]:
    """Yield batches of (query indices, reference indices, distances) within `NEAR_DISTANCE`, possibly repeated.

    This is locality-sensitive hashing by sorted permutations (Charikar, 2002). Each table sorts the references by a
    random subset of their coarse bits, and compares each query with a fixed number of neighbors in that order.
    """
    if not len(queries) or not len(references):
        return
    oriented_hashes = orient_hashes(queries).reshape(-1, 4)
    coarse_queries, coarse_references = oriented_hashes[:, 0].copy(), references[:, 0].copy()
    window, rng = min(_WINDOW, len(references)), np.random.default_rng(0)
    for _ in range(_TABLE_COUNT if window < len(references) else 1):
        key_bits = rng.permutation(64)[:_KEY_BITS].tolist()
        reference_keys = _extract_bits(coarse_references, key_bits)
        order = reference_keys.argsort(kind="stable")
        sorted_keys, windows = reference_keys[order], sliding_window_view(coarse_references[order], window)
        for offset in range(0, len(oriented_hashes), _CHUNK_SIZE):
            chunk = coarse_queries[offset : offset + _CHUNK_SIZE]
            starts = (sorted_keys.searchsorted(_extract_bits(chunk, key_bits)) - window // 2).clip(0, len(windows) - 1)
            is_candidate = np.bitwise_count(windows[starts] ^ chunk[:, None]) <= _MAX_COARSE_DISTANCE
            rows, columns = np.divmod(np.flatnonzero(is_candidate), window)
            query_indices, reference_indices = rows + offset, order[starts[rows] + columns]
            hashes1, hashes2 = oriented_hashes[query_indices], references[reference_indices]
            distances = compute_distances(hashes1, hashes2)
            is_sparse = (hashes1 & hashes2).view(np.uint8)[:, 0] >= 128
            is_similar = distances <= np.where(is_sparse, _SPARSE_DISTANCE, NEAR_DISTANCE)
            yield query_indices[is_similar] % len(queries), reference_indices[is_similar], distances[is_similar]


def _extract_bits(words: NDArray[np.uint64], bit_indices: list[int]) -> NDArray[np.uint64]:
    keys = np.zeros_like(words)
    for bit_index in bit_indices:
        keys <<= 1
        keys |= words >> bit_index & 1
    return keys


def find_nearest_distances(fingerprints: list[bytes], references: list[bytes]) -> Indices:
    """Return the Hamming distance from each of `fingerprints` to the nearest of `references`.

    The distance is `IDENTICAL` for equal signatures, and `HASH_BITS` if no reference is within `NEAR_DISTANCE`.
    """
    signatures = {reference[:SIGNATURE_BYTES] for reference in references}
    min_distances = np.where([query[:SIGNATURE_BYTES] in signatures for query in fingerprints], IDENTICAL, HASH_BITS)
    rows = np.flatnonzero(min_distances != IDENTICAL)
    for indices, _, distances in find_similar_pairs(stack_hashes(fingerprints)[rows], stack_hashes(references)):
        np.minimum.at(min_distances, rows[indices], distances)
    return min_distances

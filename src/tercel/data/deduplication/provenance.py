"""The record of the images that weights were trained and validated on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tercel.data.annotations import ImageRecord
from tercel.data.deduplication import fingerprint
from tercel.data.deduplication.fingerprint import SIGNATURE_BYTES, Indices, find_nearest_distances
from tercel.errors import DataError

MAX_RECORDED_IMAGES = 2_000_000
"""In base64, their signatures take 96 MB, and a safetensors header is limited to 100 MB."""


@dataclass(frozen=True, repr=False)
class Provenance:
    """Sorted, concatenated image signatures (see the `fingerprint` module). They contain no file names or pixels."""

    train: bytes = b""
    """The training images of these weights and of all weights that they were fine-tuned from."""
    val: bytes = b""
    """The validation images of the latest run."""

    def __repr__(self) -> str:
        return f"Provenance({len(self.train) // SIGNATURE_BYTES} train, {len(self.val) // SIGNATURE_BYTES} val)"

    def extend(self, train: Sequence[ImageRecord], val: Sequence[ImageRecord]) -> "Provenance":
        """Return the provenance of a run that starts from these weights and uses the images `train` and `val`."""
        packed_train = _pack_signatures([*_unpack_signatures(self.train), *get_fingerprints(train)])
        packed_val = _pack_signatures(get_fingerprints(val))
        if (image_count := (len(packed_train) + len(packed_val)) // SIGNATURE_BYTES) > MAX_RECORDED_IMAGES:
            message = f"The weights would record {image_count:,} images, over the limit of {MAX_RECORDED_IMAGES:,}."
            raise DataError(f"{message} Train on a subset.", parameter="data", value=image_count)
        return Provenance(packed_train, packed_val)

    def measure_train_distances(self, records: Sequence[ImageRecord]) -> Indices:
        """Return the Hamming distance from each of `records` to the nearest training image."""
        return find_nearest_distances(get_fingerprints(records), _unpack_signatures(self.train))

    def find_train_images(self, records: Sequence[ImageRecord]) -> NDArray[np.bool_]:
        """Return the mask of the training images and their copies among `records`."""
        return self.measure_train_distances(records) <= fingerprint.COPY_DISTANCE

    def find_leaked_images(self, records: Sequence[ImageRecord]) -> list[int]:
        """Return the indices of the duplicates and near-duplicates of training images among `records`."""
        return np.flatnonzero(self.measure_train_distances(records) <= fingerprint.NEAR_DISTANCE).tolist()

    def find_val_images(self, records: Sequence[ImageRecord]) -> NDArray[np.bool_] | None:
        """Return the mask of the validation images among `records`, or None if under 80% of `self.val` are found."""
        signatures = _unpack_signatures(self.val)
        distances = find_nearest_distances(get_fingerprints(records), signatures)
        is_val = distances == fingerprint.IDENTICAL
        if is_val.sum() < len(signatures):  # some may have been re-encoded
            is_val |= (distances <= fingerprint.COPY_DISTANCE) & (distances < self.measure_train_distances(records))
        return is_val if is_val.sum() >= max(0.8 * len(signatures), 1) else None


def get_fingerprints(records: Iterable[ImageRecord]) -> list[bytes]:
    return [record.fingerprint for record in records]


def _pack_signatures(fingerprints: Iterable[bytes]) -> bytes:
    return b"".join(sorted({fingerprint_bytes[:SIGNATURE_BYTES] for fingerprint_bytes in fingerprints}))


def _unpack_signatures(packed_bytes: bytes) -> list[bytes]:
    return [packed_bytes[start : start + SIGNATURE_BYTES] for start in range(0, len(packed_bytes), SIGNATURE_BYTES)]

"""Partitioning of a dataset into a run's training and validation images, and their verification on resume."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tercel.config import TrainConfig
from tercel.data.dataset import Dataset
from tercel.data.deduplication.fingerprint import SIGNATURE_BYTES
from tercel.data.deduplication.provenance import Provenance
from tercel.data.imaging.image_io import compute_digest
from tercel.data.split import Split
from tercel.errors import DataError, format_count
from tercel.evaluation.serialization import matches_saved_images
from tercel.runs.directory import DATA_RECORD, HELD_OUT, VALIDATION
from tercel.training.holdout import HeldOut, Mask, find_held_out_images, select_val_images
from tercel.utils.console import log
from tercel.utils.file_io import read_json


class SplitChecksums(msgspec.Struct):
    """Order-independent checksums of a split's image files, decoded pixels and labels.

    Splits match if either `files` or `pixels` is equal; decoded pixels can vary by decoder.
    """

    files: str
    pixels: str
    labels: str


class DataRecord(msgspec.Struct):
    """The content of data_record.json. Runs of format 1 have none."""

    checksums: dict[str, SplitChecksums]
    provenance: Provenance


@dataclass(frozen=True)
class Partition:
    train: Split
    val: Split | None
    provenance: Provenance
    files: dict[str, Any]
    """The JSON files that a new run writes, by name."""


def partition_new_run(dataset: Dataset, config: TrainConfig, parent: Provenance | None, path: Path | None) -> Partition:
    """Select a new run's splits. `parent` and `path` are the provenance and file of the initial weights, if any."""
    train, val, files = dataset["train"], None, dict[str, Any]()
    if config.val and not (val := _select_provided_val(dataset, parent)):
        # Format 1 does not list its training images, so only its held-out images are known to be unseen.
        mask = find_held_out_images(train, None, path.parent) if path and not parent else None
        if mask is None or mask.all():
            mask = select_val_images(train, config.seed, parent)
        if mask.any():
            reason = "unseen images in the validation split" if dataset.get("val") else "validation split"
            log.info(f"With no {reason}, {mask.sum()} of {len(train)} images are held out ({HELD_OUT}).")
            train, val = train[~mask], train[mask]
            files[HELD_OUT] = HeldOut.from_split(val)
        elif not (val := dataset.get("val") if len(train) == 1 else None):
            cause = f", including 1 that {config.weights} was not trained on" if parent and parent.train else ""
            message = f"A validation split needs at least 2 images{cause}; {dataset.root} has {len(train)} in total."
            raise DataError(f"{message} Add images, or pass --no-val.", parameter="data", value=dataset.root)
    provenance = (parent or Provenance()).extend(train.records, val.records if val else [])
    files[DATA_RECORD] = DataRecord(_compute_checksums(train, val), provenance)
    return Partition(train, val, provenance, files)


def partition_resumed_run(dataset: Dataset, config: TrainConfig, run_path: Path) -> Partition:
    """Restore the splits of the run at `run_path` from `dataset`. Raise if their images or labels have changed."""
    record = read_json(run_path / DATA_RECORD, DataRecord) if (run_path / DATA_RECORD).is_file() else None
    train, val, held_out = dataset["train"], None, HeldOut.from_run(run_path)
    if held_out:
        mask = held_out.find_images(train)
        if record and (mask is None or mask.sum() < len(held_out.keys)):
            mask = record.provenance.find_val_images(train.records)
        if mask is None:
            raise _make_changed_data_error("val images", dataset, run_path)
        train, val = train[~mask], train[mask]
    elif config.val and not (val := _select_provided_val(dataset, record.provenance if record else None)):
        val = dataset.get("val")
    if record is None:
        if val and not matches_saved_images(run_path / VALIDATION, val):
            raise _make_changed_data_error("val images", dataset, run_path)
        return Partition(train, val, Provenance().extend(train.records, val.records if val else []), {})
    checksums = _compute_checksums(train, val)
    for split_name, expected in record.checksums.items():
        actual = checksums.get(split_name)
        if actual == expected or (split_name == "train" and _has_random_transforms(train)):
            continue
        if not actual or (actual.files != expected.files and actual.pixels != expected.pixels):
            raise _make_changed_data_error(f"{split_name} images", dataset, run_path)
        if actual.labels != expected.labels:
            raise _make_changed_data_error(f"{split_name} labels", dataset, run_path)
    return Partition(train, val, record.provenance, {})


def _select_provided_val(dataset: Dataset, provenance: Provenance | None) -> Split | None:
    return exclude_trained_images(dataset, "val", provenance) if dataset.has_own_val else None


def find_excluded_images(dataset: Dataset, split_name: str, provenance: Provenance) -> Mask:
    """Return the mask of the images in the split `split_name` that duplicate training images of `provenance`.

    Two groups are kept and reported as leaks: the images that the model was validated on, and those that the dataset
    has in both train and `split_name`, so that scores on its published splits remain comparable.
    """
    records = dataset[split_name].records
    mask = provenance.find_train_images(records)
    if mask.any() and split_name != "train" and "train" in dataset:
        mask &= ~Provenance().extend(dataset["train"].records, []).find_train_images(records)
    if mask.any() and (is_val := provenance.find_val_images(records)) is not None:
        mask &= ~is_val
    return mask


def exclude_trained_images(dataset: Dataset, split_name: str, provenance: Provenance | None) -> Split:
    """Return the split `split_name` without the images of `find_excluded_images`."""
    if not provenance or not (mask := find_excluded_images(dataset, split_name, provenance)).any():
        return dataset[split_name]
    count_text = format_count(int(mask.sum()), "image")
    log.info(f"The model was trained on {count_text} of the {split_name} split, which are not scored.")
    return dataset[split_name][~mask]


def _compute_checksums(train: Split, val: Split | None) -> dict[str, SplitChecksums]:
    return {name: _compute_split_checksums(split) for name, split in (("train", train), ("val", val)) if split}


def _compute_split_checksums(split: Split) -> SplitChecksums:
    digests = [record.digest or b"" for record in split.records]
    signatures = [record.fingerprint[:SIGNATURE_BYTES] for record in split.records]
    return SplitChecksums(_hash_unordered(digests), _hash_unordered(signatures), _hash_labels(split))


def _hash_unordered(digests: list[bytes]) -> str:
    return compute_digest(b"".join(sorted(digests))).hex()


def _hash_labels(split: Split) -> str:
    """Hash the boxes and classes of each image in `split`. Masks are omitted to avoid decoding them."""
    annotations = split.annotations
    rows = np.column_stack([annotations.boxes.round(2), annotations.labels, annotations.crowd]).astype("<f4")
    offsets = annotations.get_image_offsets(len(split)).tolist()
    return _hash_unordered([compute_digest(rows[start:stop].tobytes()) for start, stop in pairwise(offsets)])


def _has_random_transforms(split: Split) -> bool:
    """Return whether `split` is a Python sequence whose pixels differ on each access, so that no checksum applies."""
    try:
        for index in range(min(len(split), 64) if split.is_from_python else 0):
            split.load_image(index)  # Raises if the pixels differ from those read when the dataset was opened.
    except DataError:
        return True
    return False


def _make_changed_data_error(subject: str, dataset: Dataset, run_path: Path) -> DataError:
    message = f"The {subject} of {dataset.root} have changed since {run_path} was created, so it cannot be resumed."
    remedy = f"Restore them, or start a new run with --weights {run_path}."
    return DataError(f"{message} {remedy}", parameter="data", value=dataset.root)

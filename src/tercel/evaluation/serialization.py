"""The format of validation.npz: a JSON header followed by NumPy arrays, without pickled objects."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import msgspec
import numpy as np

from tercel.data.split import Split
from tercel.evaluation.output_evaluator import OutputEvaluator
from tercel.tasks import OutputType
from tercel.utils.file_io import write_atomically

Records = dict[int, dict[OutputType, Any]]
"""Each output evaluator's record, by image index and output type."""
_Evaluators = Mapping[OutputType, OutputEvaluator[Any]]
_VERSION = 1


class _Header(msgspec.Struct):
    version: int
    task: str
    classes: list[str]
    images: list[bytes]
    """The digest and the name of each image."""
    counts: list[int]
    """The number of rows of each array that belong to each image."""
    extras: list[list[Any]]
    """The result of `OutputEvaluator.serialize_extras` for each image."""
    leaked: list[int] = []
    """The indices of the images that are near-duplicates of training images."""


def _get_image_keys(split: Split) -> list[bytes]:
    return [(record.digest or b"") + record.name.encode(errors="backslashreplace") for record in split.records]


def _get_array_sources(evaluators: _Evaluators) -> dict[str, OutputType]:
    """Return the array names of `evaluators` in file order, each with an output type whose records contain it."""
    return {name: output_type for output_type, evaluator in evaluators.items() for name in evaluator.array_names}


def write_records(path: Path, split: Split, evaluators: _Evaluators, records: Records, leaked: list[int]) -> None:
    """Write the `records` of the images of `split`, and the image indices `leaked`, to `path`."""
    rows, keys = [records[index] for index in sorted(records)], _get_image_keys(split)
    columns = [[getattr(row[key], name) for row in rows] for name, key in _get_array_sources(evaluators).items()]
    extras = [[value for key in evaluators for value in evaluators[key].serialize_extras(row[key])] for row in rows]
    image_keys, row_counts = [keys[index] for index in sorted(records)], [*map(len, columns[0])]
    header = msgspec.json.encode(_Header(_VERSION, split.task, split.classes, image_keys, row_counts, extras, leaked))
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, np.frombuffer(header, np.uint8), *map(np.concatenate, columns))


def _read_file(path: Path) -> tuple[_Header, list[Any]] | None:
    with suppress(OSError, EOFError, ValueError, BadZipFile, msgspec.DecodeError):
        with path.open("rb") as file, np.load(file) as arrays:
            header_bytes, *columns = arrays.values()
        return msgspec.json.decode(header_bytes.tobytes(), type=_Header), columns
    return None


def matches_saved_images(path: Path, split: Split) -> bool:
    """Return False if the image digests in `path` differ from those of `split`. File names are not compared."""
    if (content := _read_file(path)) is None:
        return True
    digests = sorted(record.digest or b"" for record in split.records)
    return digests == sorted(key[: len(digests[0])] for key in content[0].images)


def read_records(path: Path, split: Split, evaluators: _Evaluators) -> tuple[Split, Records, list[int]] | None:
    """Read `path` as (subset of `split`, records, leaked indices). Return None if it is unreadable or incompatible."""
    if (content := _read_file(path)) is None:
        return None
    (header, columns), array_sources = content, _get_array_sources(evaluators)
    indices_by_key = {key: index for index, key in enumerate(_get_image_keys(split))}
    is_compatible = (header.version, header.task, header.classes) == (_VERSION, split.task, split.classes)
    if not is_compatible or len(columns) != len(array_sources) or not indices_by_key.keys() >= set(header.images):
        return None
    subset, records = split[[indices_by_key[key] for key in header.images]], Records()
    for index, (start, end) in enumerate(pairwise(np.cumsum([0, *header.counts]))):
        arrays = {name: column[start:end] for name, column in zip(array_sources, columns, strict=True)}
        extras, size = header.extras[index], subset.records[index].size
        records[index] = {key: evaluator.deserialize(arrays, extras, size) for key, evaluator in evaluators.items()}
    return subset, records, header.leaked

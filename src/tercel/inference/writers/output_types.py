"""The file formats and CSV columns of each output type."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tercel.errors import ConfigError, make_unknown_choice_error
from tercel.inference.writers import label_sets
from tercel.models.spec import ModelSpec
from tercel.structures import Prediction
from tercel.tasks import BOXES, MASKS, SEMANTIC, OutputType

CsvRows = dict[Hashable, list[Any]]
"""Cell values by row key. Cells with the same key, such as an instance index, are merged across output types."""


class OutputWriter(NamedTuple):
    """The formats and CSV columns that one output type adds."""

    description: str
    formats: tuple[str, ...]
    csv_columns: tuple[str, ...]
    compute_csv_rows: Callable[[Prediction], CsvRows]
    label_layouts: dict[str, Callable[[ModelSpec], label_sets.LabelLayout]]
    """A layout factory for each of `formats` that is a dataset format."""


def _compute_box_rows(prediction: Prediction) -> CsvRows:
    values = np.column_stack([prediction.scores.astype(float).round(4), prediction.boxes.astype(float).round(2)])
    return dict(enumerate([name, *row] for name, row in zip(prediction.names, values.tolist(), strict=True)))


def _compute_mask_area_rows(prediction: Prediction) -> CsvRows:
    return dict(enumerate([int(pixels.sum())] for pixels, _, _ in prediction.patches()))


def _compute_class_area_rows(prediction: Prediction) -> CsvRows:
    chunks = np.array_split(np.asarray(prediction.label_map), 16)  # limits the int64 copy that `bincount` makes
    areas = np.sum([np.bincount(chunk.ravel(), minlength=len(prediction.classes)) for chunk in chunks], 0)
    rows = zip(prediction.classes, areas.tolist(), (areas / areas.sum()).round(6).tolist(), strict=True)
    return {(SEMANTIC, label): [*row] for label, row in enumerate(rows) if areas[label]}


OUTPUT_WRITERS: dict[OutputType, OutputWriter] = {
    BOXES: OutputWriter(
        "boxes",
        ("drawn", "coco", "csv", "yolo", "labelme"),
        ("class", "score", "x1", "y1", "x2", "y2"),
        _compute_box_rows,
        {"yolo": label_sets.make_yolo_layout, "labelme": label_sets.make_labelme_layout},
    ),
    MASKS: OutputWriter(
        "masks", ("masks",), ("pixels",), _compute_mask_area_rows, {"masks": label_sets.make_instance_mask_layout}
    ),
    SEMANTIC: OutputWriter(
        "label maps",
        ("drawn", "masks", "csv"),
        ("class", "pixels", "share"),
        _compute_class_area_rows,
        {"masks": label_sets.make_class_mask_layout},
    ),
}


def get_output_writers(spec: ModelSpec) -> list[OutputWriter]:
    return [OUTPUT_WRITERS[output_type] for output_type in spec.output_types if output_type in OUTPUT_WRITERS]


def resolve_formats(spec: ModelSpec, formats: Sequence[str]) -> Sequence[str]:
    """Return `formats`, or if it is empty the first two that `spec` supports. Raise `ConfigError` if unsupported."""
    writers = get_output_writers(spec)
    choices = list(dict.fromkeys(name for writer in writers for name in writer.formats))
    for name in formats:
        if not any(name in writer.formats for writer in OUTPUT_WRITERS.values()):
            raise make_unknown_choice_error("format", name, choices, f"Choose --format from: {', '.join(choices)}.")
        if name not in choices:
            outputs = " and ".join(writer.description for writer in writers)
            message = f"{spec.name} predicts {outputs}, which --format {name} cannot store. Use {', '.join(choices)}."
            raise ConfigError(message, parameter="format", value=name)
    return formats or choices[:2]

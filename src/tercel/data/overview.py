"""Summary statistics of a dataset, and a contact sheet of annotated images."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tercel import drawing, masks
from tercel.data.dataset import Dataset
from tercel.data.split import Split
from tercel.data.transforms import functional
from tercel.tasks import BOXES, MASKS, get_task
from tercel.utils.concurrency import prefetch_map

SHEET_COLUMNS, SHEET_ROWS = 4, 4
TILE_SIZE = 300, 400
CAPTION_HEIGHT = 18


def count_by_size(areas: NDArray[Any]) -> list[int]:
    """Return the number of `areas` in COCO's small, medium and large ranges."""
    return np.bincount(np.digitize(areas, [32**2, 96**2]), minlength=3).tolist()


def _compute_box_statistics(split: Split) -> dict[str, Any]:
    annotations = split.annotations[split.annotations.labels >= 0]
    areas = (annotations.boxes[:, 2:] - annotations.boxes[:, :2]).prod(1)
    class_counts = np.bincount(annotations.labels, minlength=len(split.classes)).tolist()
    return {
        "crowds": int(annotations.crowd.sum()),
        "images_without_objects": len(split) - len(np.unique(annotations.image_indices)),
        "most_objects": split.max_object_count,
        "sizes": dict(zip(("small", "medium", "large"), count_by_size(areas), strict=True)),
        "per_class": dict(zip(split.classes, class_counts, strict=True)),
    }


STATISTICS_FUNCTIONS = {BOXES: _compute_box_statistics}
"""The function that computes the statistics of each output type."""


def compute_statistics(split: Split) -> dict[str, Any]:
    """Return the image and instance counts of `split`, its range of image sizes, and each output type's statistics."""
    statistics: dict[str, Any] = {"images": len(split), "objects": split.object_count}
    if len(split):
        statistics["heights"], statistics["widths"] = np.stack([split.sizes.min(0), split.sizes.max(0)], 1).tolist()
    for output_type, compute_output_statistics in STATISTICS_FUNCTIONS.items():
        if output_type in split.output_types:
            statistics |= compute_output_statistics(split)
    return statistics


def format_statistics(split_statistics: dict[str, dict[str, Any]]) -> list[list[str]]:
    """Return table rows with a header cell and one cell for each split in `split_statistics`."""
    rows: dict[str, dict[str, str]] = {}
    for split_name, statistics in split_statistics.items():
        values = {key.replace("_", " "): value for key, value in statistics.items() if not isinstance(value, dict)}
        values |= {f"{size} objects": count for size, count in statistics.get("sizes", {}).items()}
        values |= {f"objects of {name}": count for name, count in statistics.get("per_class", {}).items()}
        for title, value in values.items():
            text = "-".join(map(str, dict.fromkeys(value))) if isinstance(value, list) else f"{value:,}"
            rows.setdefault(title, {})[split_name] = text
    return [[title, *(row.get(name, "") for name in split_statistics)] for title, row in rows.items()]


def draw_contact_sheet(dataset: Dataset) -> Image.Image | None:
    """Draw a grid of evenly spaced images of `dataset` with their training targets. Return None if it has none."""
    image_refs = [(split, index) for split in dataset.values() for index in range(len(split))]
    if not image_refs:
        return None
    indices = np.unique(np.linspace(0, len(image_refs) - 1, SHEET_COLUMNS * SHEET_ROWS).astype(int))
    image_refs = [image_refs[index] for index in indices]
    cell_height, cell_width = TILE_SIZE[0] + CAPTION_HEIGHT, TILE_SIZE[1] + 4
    column_count, row_count = min(len(image_refs), SHEET_COLUMNS), -(-len(image_refs) // SHEET_COLUMNS)
    contact_sheet = Image.new("RGB", (cell_width * column_count, cell_height * row_count), "white")
    tiles = prefetch_map(lambda image_ref: _draw_tile(*image_ref), image_refs)
    for tile_index, ((split, index), tile) in enumerate(zip(image_refs, tiles, strict=True)):
        left, top = tile_index % SHEET_COLUMNS * cell_width + 2, tile_index // SHEET_COLUMNS * cell_height
        contact_sheet.paste(tile, (left, top + CAPTION_HEIGHT))
        contact_sheet.paste("black", (left, top + 2), drawing.render_text(split.records[index].name[-60:], 11))
    return contact_sheet


def _draw_tile(split: Split, index: int) -> Image.Image:
    """Draw `split[index]` at `TILE_SIZE`. Instance masks are drawn even if the task does not use them."""
    sample = replace(split, task=get_task({*split.output_types, MASKS}))[index]
    sample = functional.resize(sample, functional.scale_size(sample.size, min(np.divide(TILE_SIZE, sample.size))))
    image = sample.image
    if sample.label_map is not None:
        image = drawing.draw_label_map(image, sample.label_map, [*split.colors, drawing.VOID_COLOR])
    if sample.masks is not None:
        crop_box_pairs = zip(sample.masks.astype(np.float32), sample.boxes, strict=True)
        image = drawing.draw_masks(image, (masks.paste_crop(crop, box, sample.size) for crop, box in crop_box_pairs))
    label_crowd_pairs = zip(sample.labels, sample.crowd, strict=True)
    captions = ["ignored" if is_crowd else split.classes[label] for label, is_crowd in label_crowd_pairs]
    return drawing.draw_boxes(image, sample.boxes, sample.labels, captions)

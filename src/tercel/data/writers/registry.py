"""The table of dataset writers, by output type and target format."""

from collections.abc import Callable

from tercel.data.dataset import Dataset
from tercel.data.writers import coco, masks, voc, yolo
from tercel.data.writers.base import DatasetWriter
from tercel.errors import ConfigError
from tercel.tasks import BOXES, MASKS, SEMANTIC, TASK_OUTPUTS, OutputType

WriteFunction = Callable[[DatasetWriter], None]

_BOX_WRITERS: dict[str, WriteFunction] = {"coco": coco.write_dataset, "voc": voc.write_dataset}
WRITERS: dict[OutputType, dict[str, WriteFunction]] = {
    BOXES: _BOX_WRITERS | {"yolo": yolo.write_boxes, "masks": masks.write_instances},
    MASKS: {"yolo": yolo.write_polygons},
    SEMANTIC: {"masks": masks.write_label_maps},
}
"""For a task with several output types, the entry of a later type overrides that of an earlier one."""


def get_write_function(dataset: Dataset, target_format: str) -> WriteFunction:
    """Return the function that writes `dataset` in `target_format`. Raise `ConfigError` if there is none."""
    write_functions = dict(item for key in TASK_OUTPUTS[dataset.task] for item in WRITERS.get(key, {}).items())
    if target_format not in write_functions:
        problem = f"{dataset.root} has {dataset.task} labels, so there are no objects to write as {target_format}"
        raise ConfigError(f"{problem}. Use --to {' or '.join(write_functions)}.", parameter="to", value=target_format)
    return write_functions[target_format]

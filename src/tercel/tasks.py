"""Output types, and the public task names that denote sets of them.

A model declares its output types. Each layer (evaluation, merging, writers, export, reports) has one table keyed by
output type, so shared code never branches on a task name.
"""

from collections.abc import Collection
from typing import Final, Literal

Task = Literal["detection", "instance", "semantic"]

OutputType = str
"""The key of an output's scores in JSON results. It is a plain string, because checkpoints hold only plain values."""
BOXES: Final = "box"
MASKS: Final = "mask"
SEMANTIC: Final = "semantic"

TASK_OUTPUTS: dict[Task, tuple[OutputType, ...]] = {
    "detection": (BOXES,),
    "instance": (BOXES, MASKS),
    "semantic": (SEMANTIC,),
}


def get_task(output_types: Collection[OutputType]) -> Task:
    """Return the task with the most output types that are all in `output_types`."""
    supported_tasks = (task for task, task_outputs in TASK_OUTPUTS.items() if set(task_outputs) <= set(output_types))
    return max(supported_tasks, key=lambda task: len(TASK_OUTPUTS[task]))

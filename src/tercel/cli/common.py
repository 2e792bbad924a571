"""Options and output formatting shared by the subcommands."""

import json
import sys
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from tercel.config import DataConfig, DeviceConfig
from tercel.errors import format_list

Json = Annotated[bool, Parameter(negative=(), help="Print one JSON object to standard output.")]
_SCALES_HELP = "Average over these scales, such as 0.75 1 1.25."
Scales = Annotated[tuple[float, ...], Parameter(consume_multiple=True, help=_SCALES_HELP)]
Flip = Annotated[bool, Parameter(negative=(), help="Average with the horizontally flipped image.")]
_SLICE_SIZE_HELP = "Split large images into tiles of the training images' size, such as 640 or 640x480."
SliceSize = Annotated[str | None, Parameter(help=_SLICE_SIZE_HELP)]
Overlap = Annotated[float, Parameter(help="The fraction by which adjacent tiles overlap.")]
SplitName = Annotated[str | None, Parameter(help="train, val or test. Default: val, else test, else the only split.")]


def make_option_group(title: str, sort_key: int, **options: Any) -> Parameter:
    """Expose each field of a dataclass as a flag, grouped under `title` in `--help`."""
    return Parameter(name="*", group=Group(title, sort_key=sort_key), **options)


DeviceOptions = Annotated[DeviceConfig | None, make_option_group("Device", 4)]
DataOptions = Annotated[DataConfig | None, make_option_group("Reading the data", 5, negative_bool=())]


def get_overrides(*configs: Any) -> dict[str, Any]:
    """Return the fields of the dataclasses `configs` that differ from their defaults, as keyword arguments."""
    values = ((field, getattr(config, field.name)) for config in filter(None, configs) for field in fields(config))
    return {field.name: value for field, value in values if value != field.default}


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, default=str))


def print_table(header: list[str], rows: list[list[Any]], text_columns: int = 1) -> None:
    """Print a table with the first `text_columns` columns left-aligned and the others right-aligned."""
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table)


def print_scores(scores: dict[str, Any], as_json: bool) -> None:
    from tercel.evaluation.evaluator import EVALUATORS, WITHOUT_LEAKS, describe_leaks, format_score

    if as_json:
        print_json(scores)
        return
    output_scores = {output_type: values for output_type, values in scores.items() if output_type in EVALUATORS}
    if not output_scores:
        return
    first_metrics = next(iter(output_scores.values()))
    metric_names = [key for key in first_metrics if key != "per_class"]
    rows = [[key, *(format_score(metrics[key]) for metrics in output_scores.values())] for key in metric_names]
    print_table(["", *output_scores], rows)
    if "voc" in scores:
        print("VOC box AP:", ", ".join(f"{format_score(scores['voc'][f'AP{year}'])} ({year})" for year in (2007, 2012)))
    print()
    class_scores = [metrics["per_class"] for metrics in output_scores.values()]
    by_class = {name: [column[name] for column in class_scores] for name in first_metrics["per_class"]}
    absent_classes = [name for name, values in by_class.items() if set(values) == {None}]
    rows = [[name, *map(format_score, values)] for name, values in by_class.items() if name not in absent_classes]
    print_table(["class", *(EVALUATORS[output_type].class_metric_title for output_type in output_scores)], rows)
    if absent_classes:
        print(f"Not in these images: {format_list(absent_classes)}")
    if WITHOUT_LEAKS in scores:
        print(f"\n{describe_leaks(scores)}")


def print_run(path: Path, scores: dict[str, Any], as_json: bool) -> None:
    """Print the `scores` of the run at `path`, and the command that predicts with it."""
    from tercel.utils.console import format_command

    if as_json:
        print_json(scores | {"path": path})
        return
    print_scores(scores, as_json)
    print(f"\nThe run is in {path}. To use it: {format_command('predict', path, 'IMAGES')}")

"""`tercel check`."""

from dataclasses import asdict
from pathlib import Path

from tercel.cli.common import DataOptions, Json, get_overrides, print_json, print_table
from tercel.errors import format_count, format_list

MAX_PRINTED_PROBLEMS = 40


def run_command(data: Path, /, *, out: Path | None = None, data_config: DataOptions = None, json: Json = False) -> int:
    """Show a dataset's format, splits, classes and problems.

    The exit status is 1 if an error would block training.

    Args:
        data: A directory of images and labels, or an annotation file.
        out: The directory for the contact sheet. Default: Tercel's cache.
    """
    from tercel.api.checking import check
    from tercel.data.overview import format_statistics

    result = check(data, out=out, **get_overrides(data_config))
    if json:
        print_json(asdict(result))
        return int(not result.ok)
    if result.task:
        print(f"{data}: {result.format} format, {result.task} labels. Classes: {format_list(result.classes, 100)}\n")
        print_table(["", *result.splits], format_statistics(result.splits))
        print()
    problems = [f"{problem.severity}: {problem}" for problem in result.problems[:MAX_PRINTED_PROBLEMS]]
    for line in result.notes + problems:
        print(line)
    if len(result.problems) > MAX_PRINTED_PROBLEMS:
        print(f"...and {len(result.problems) - MAX_PRINTED_PROBLEMS:,} more problems, which --json lists.")
    if unused_count := sum(map(len, result.unused_files.values())):
        print(f"Not used: {format_count(unused_count, 'file')}. --json lists each with the reason.")
    if result.seconds:
        print("Read the labels in {labels:.1f} s, and checked the images in {images:.1f} s.".format(**result.seconds))
    if result.sheet:
        print(f"The labels are drawn in {result.sheet}")
    print("No errors block training." if result.ok else "The errors above would block training.")
    return int(not result.ok)

"""`tercel convert`."""

from pathlib import Path

from tercel.cli.common import DataOptions, Json, get_overrides, print_json
from tercel.config import TargetFormat
from tercel.errors import format_count


def run_command(
    data: Path, out: Path, /, *, to: TargetFormat, data_config: DataOptions = None, json: Json = False
) -> None:
    """Write a dataset in another format.

    It copies the images, and reports what the format cannot store.

    Args:
        data: A directory of images and labels, or an annotation file.
        out: A new or empty directory.
        to: The format to write.
    """
    from tercel.api.conversion import convert

    result = convert(data, out, to=to, **get_overrides(data_config))
    if json:
        print_json(vars(result))
    else:
        print(f"Wrote {format_count(result.images, 'image')} in {to} format to {result.path}")

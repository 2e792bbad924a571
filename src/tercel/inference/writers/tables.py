"""The files that contain the predictions of all images, COCO results and CSV. Both are written incrementally."""

import csv
import io
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from tercel.evaluation.results_file import to_results
from tercel.inference.sources import MediaSource
from tercel.inference.writers.output_types import get_output_writers
from tercel.models.spec import ModelSpec
from tercel.structures import Prediction
from tercel.utils.file_io import write_atomically

FILE_NAMES = {"coco": "predictions.json", "csv": "predictions.csv"}

RowAppender = Callable[[bytes], None]


def encode_rows(format_name: str, source: MediaSource, prediction: Prediction, spec: ModelSpec) -> bytes:
    """Return the rows of `prediction` for the image `source`, in the format `format_name`. Thread-safe."""
    if format_name == "coco":
        image_id = source.id if source.frame is None else source.key
        results = to_results(prediction, image_id, source.name, spec.category_ids, source.frame)
        return b",\n".join(map(msgspec.json.encode, results))
    source_cells = {"file": _escape_formula(source.name), "frame": source.frame}
    rows: dict[Hashable, dict[str, Any]] = defaultdict(source_cells.copy)
    for writer in get_output_writers(spec):
        for key, values in writer.compute_csv_rows(prediction).items():
            cells = (_escape_formula(value) if isinstance(value, str) else value for value in values)
            rows[key].update(zip(writer.csv_columns, cells, strict=True))
    csv.DictWriter(text := io.StringIO(), _get_csv_columns(spec), quoting=csv.QUOTE_NONNUMERIC).writerows(rows.values())
    return text.getvalue().encode()


def _escape_formula(cell: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `cell` as a formula, also after full-width conversion."""
    is_formula = unicodedata.normalize("NFKC", cell).lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula or cell.startswith(("\t", "\r", "\n")) else cell


def _get_csv_columns(spec: ModelSpec) -> list[str]:
    columns = (column for writer in get_output_writers(spec) for column in writer.csv_columns)
    return ["file", "frame", *dict.fromkeys(columns)]


def _encode_csv_header(spec: ModelSpec, file_names: Sequence[str]) -> bytes:
    # Excel decodes UTF-8 only after a byte order mark, which some other readers do not strip.
    encoding = "utf-8" if all(map(str.isascii, (*spec.classes, *file_names))) else "utf-8-sig"
    return (",".join(_get_csv_columns(spec)) + "\r\n").encode(encoding)


@contextmanager
def open_table(format_name: str, path: Path, spec: ModelSpec, file_names: Sequence[str]) -> Iterator[RowAppender]:
    """Yield a function that appends rows to `path`. The file is written atomically."""
    header = b"[\n" if format_name == "coco" else _encode_csv_header(spec, file_names)
    separator, footer = (b",\n", b"\n]\n") if format_name == "coco" else (b"", b"")
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:

        def append_rows(rows: bytes) -> None:
            if rows:
                file.write(separator + rows if file.tell() > len(header) else rows)

        file.write(header)
        yield append_rows
        file.write(footer)

"""The mapping from mask values to classes, read from a class list or inferred from the masks."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.paths import normalize_class_name
from tercel.data.readers import voc
from tercel.data.readers.base import make_data_error
from tercel.data.readers.common import EMPTY_CLASS_LIST_REASON, parse_number, read_class_list, read_csv_rows
from tercel.data.readers.mask_files import GRAY, MaskSummary, read_mask_values, unpack_color
from tercel.structures import IGNORE_INDEX
from tercel.utils.file_io import read_lines

MAX_CLASS_COUNT = 4096
VOC_VOID_COLOR = 0xE0E0C0
MIN_GRAY_LEVEL_GAP = 32
"""If all mask values differ by at least this, they were scaled for display, and 255 is a class instead of void."""
NUMBERED_CLASS_PATTERN = re.compile(r"(\d{1,4})\s*[\s:,=]\s*(.+)")
"""A line of a class list that starts with the class's pixel value."""
_VOC_MASK_PATH = re.compile(r"SegmentationClass\w*/20\d\d_\d{6}\.png$|VOC20\d\d/SegmentationClass/\d{6}")
_TOTAL_ROW = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_LABELMAP_LINE = re.compile(r"(.*?):((?:[\d. ]+[,;\t]){2}[^:]*)")
"""A class name, which may contain commas and colons, and its color."""


@dataclass(frozen=True)
class ClassMapping:
    """The mapping from the pixel values of a set of masks to classes."""

    names: dict[int, str]
    """The class name of each pixel value."""
    void_values: frozenset[int]
    by_color: bool = False
    source: str = ""
    """The file or dataset that defines `names`. Empty if they were inferred from the masks."""

    def map_to_labels(self, values: NDArray[Any]) -> NDArray[np.int16]:
        """Map pixel `values` to class indices. Values that are not in `names` become `IGNORE_INDEX`."""
        class_values = np.array(list(self.names), np.int64)
        if values.dtype == np.uint8:
            lookup_table = np.full(max(256, class_values.max(initial=0) + 1), IGNORE_INDEX, np.int16)
            lookup_table[class_values] = np.arange(len(class_values))
            return lookup_table.take(values)
        sort_indices = class_values.argsort()
        nearest_indices = sort_indices[class_values[sort_indices].searchsorted(values).clip(max=len(class_values) - 1)]
        return np.where(class_values[nearest_indices] == values, nearest_indices, IGNORE_INDEX).astype(np.int16)

    def read_label_map(self, path: Path, additional_paths: Sequence[Path] = ()) -> NDArray[np.int16]:
        values, properties = read_mask_values(path, additional_paths=additional_paths)
        if not self.by_color or properties["is_color"]:
            return self.map_to_labels(values)
        return self.map_to_labels(np.array([_get_color(value, properties["palette"]) for value in range(256)]))[values]

    def format_value(self, value: int) -> str:
        return _format_value(value, self.by_color)


def _format_value(value: int, by_color: bool) -> str:
    return f"#{value:06x}" if by_color else str(value)


def _get_color(value: int, palette: dict[int, int] | None) -> int:
    return palette[value] if palette else value * GRAY


def count_pixels(summary: MaskSummary, by_color: bool) -> Counter[int]:
    counts: Counter[int] = Counter()
    for value, count in summary.counts.items():
        counts[_get_color(value, summary.palette) if by_color and not summary.is_color else value] += count
    return counts


def find_class_mapping(
    directory: DatasetDirectory, summaries: dict[str, MaskSummary], ignore_value: int | None
) -> ClassMapping:
    """Return the mapping of the masks in `summaries`, from a class list in `directory` or else from their values.

    `ignore_value` is a pixel value that the user declared void.
    """
    mask_summaries = list(summaries.values())
    mask_colors = {value for summary in mask_summaries for value in count_pixels(summary, True)}
    is_rgb = len(mask_summaries) > 0 and all(summary.is_color for summary in mask_summaries)
    names, source = _read_color_table(directory, mask_colors, is_rgb)
    by_color = _is_color_coded(mask_summaries, names)
    values = {value for summary in mask_summaries for value in count_pixels(summary, by_color)}
    void_values = set() if ignore_value is None else {ignore_value * (GRAY if by_color and ignore_value < 256 else 1)}
    if by_color and not names and (mask := next((name for name in summaries if "panoptic" in name.lower()), None)):
        problem = "is a panoptic mask, whose colors are segment ids. If they are classes, list them in labelmap.txt."
        remedy = "Otherwise, put the JSON file with their segments_info in DATA, and in --labels if that is set."
        raise make_data_error(mask, problem, remedy)
    if by_color:
        void_values |= {VOC_VOID_COLOR} - names.keys()
    else:
        names, source = (dict(enumerate(names.values())), source) if names else _read_value_names(directory, summaries)
        if len(names) > 1 and {summary.page_count for summary in mask_summaries} == {len(names)}:  # one class per page
            names = ({0: "background"} if 0 in values else {}) | dict(enumerate(names.values(), 1))
        void_values |= {65535} - names.keys() if len(names) > 255 else set()
        if ignore_value != 255 and 255 in values and 255 not in names:
            if len(names) <= 2 and _is_binary(summaries):
                background, foreground = ["background", *names.values()][-2:] if names else ("0", "1")
                return ClassMapping({0: background, 255: foreground}, frozenset(void_values), False, source)
            is_scaled = np.diff(sorted(values | {0})).min() >= MIN_GRAY_LEVEL_GAP
            void_values |= {255} if names or not (is_scaled or 254 in values) else set()
    if not names:
        class_values = _select_class_values(mask_summaries, values - void_values, by_color)
        names = {value: _format_value(value, by_color) for value in sorted(class_values)}
    if len(names) > MAX_CLASS_COUNT:
        problem = f"has masks with {len(names):,} distinct values; the maximum is {MAX_CLASS_COUNT:,}."
        raise make_data_error(directory.root, problem, "Check that the files are label maps.")
    names = {value: name for value, name in names.items() if value not in void_values}
    if duplicate_names := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise make_data_error(source, f"has several values named '{duplicate_names[0]}'. Use unique class names.")
    return ClassMapping(names, frozenset(void_values), by_color, source)


def _is_color_coded(summaries: list[MaskSummary], names_by_color: dict[int, str]) -> bool:
    palette_items = {pair for summary in summaries for pair in (summary.palette or {}).items()}
    is_renumbered = len(palette_items) > len(dict(palette_items))  # by a PNG optimizer; only colors are consistent
    mask_colors = {value for summary in summaries for value in count_pixels(summary, True)}
    are_colors_listed = bool(mask_colors and mask_colors <= names_by_color.keys())
    return is_renumbered or any(summary.is_color for summary in summaries) or are_colors_listed


def _is_binary(summaries: dict[str, MaskSummary]) -> bool:
    """Return whether the masks in `summaries` contain only 0 and 255, apart from interpolation artifacts on edges."""
    value_sets = {path: set(summary.block_values) - {0} for path, summary in summaries.items() if not summary.is_lossy}
    file_by_values = {frozenset(values): path for path, values in value_sets.items() if values}
    if file_by_values.keys() == {frozenset({1}), frozenset({255})}:
        problem = f"has the foreground value 1, but {file_by_values[frozenset({255})]} has 255."
        remedy = "Use one value in all masks, or pass --ignore 255 if 255 is void."
        raise make_data_error(file_by_values[frozenset({1})], problem, remedy)
    return file_by_values.keys() <= {frozenset({255})}


def _select_class_values(summaries: list[MaskSummary], values: set[int], by_color: bool) -> set[int]:
    """Return the `values` that are classes: those that fill a 2×2 block, or are consecutive from the minimum."""
    lossless_summaries = [summary for summary in summaries if not summary.is_lossy]
    class_values = values & {
        _get_color(value, summary.palette) if by_color and not summary.is_color else value
        for summary in lossless_summaries
        for value in summary.block_values
    }
    next_value = min(values, default=0)
    while lossless_summaries and not by_color and next_value in values:
        class_values.add(next_value)
        next_value += 1
    return class_values


def _parse_integer(text: str, upper_bound: int, file_name: str, class_name: str) -> int:
    with suppress(ValueError):
        if (value := parse_number(text)).is_integer() and 0 <= value < upper_bound:
            return int(value)
    problem = f"has '{text}' in the row of '{class_name}'; expected an integer in [0, {upper_bound - 1}]."
    raise make_data_error(file_name, problem, "Fix the row.")


def _read_color_table(directory: DatasetDirectory, mask_colors: set[int], is_rgb: bool) -> tuple[dict[int, str], str]:
    """Read CVAT's labelmap.txt ("name:r,g,b::"), a class_dict.csv (name, r, g, b), or CamVid's label_colors.txt."""
    for file_name in directory.find_by_name("labelmap.txt", "class_dict.csv"):
        if file_name.lower().endswith(".csv"):
            rows = read_csv_rows(directory, file_name, "name", "r", "g", "b")
            rows = [row for row in rows if not _TOTAL_ROW.fullmatch(row[0]) or _is_class_row(row, rows, mask_colors)]
        else:
            rows = _read_labelmap_rows(directory, file_name)
        names_by_color: dict[int, str] = {}
        for label, *channels in rows:
            packed_color = _parse_color(channels, file_name, label)
            if names_by_color.setdefault(packed_color, normalize_class_name(label)) != normalize_class_name(label):
                problem = f"assigns '{names_by_color[packed_color]}' and '{label}' the same color."
                raise make_data_error(file_name, problem, "Export it again.")
        if names_by_color:
            return names_by_color, file_name
        if file_name.lower().endswith(".csv"):
            directory.mark_skipped([file_name], EMPTY_CLASS_LIST_REASON)
    for file_name in directory.find_by_name("label_colors.txt")[:1]:
        names_by_color = {color: label for label, color in read_label_colors(directory, file_name) if color is not None}
        if is_rgb and mask_colors <= names_by_color.keys():  # index masks need not follow the order of this file
            return names_by_color, file_name
        directory.mark_skipped([file_name], "Color lists that do not cover the masks' colors")
    return {}, ""


def _is_class_row(row: list[str], rows: list[list[str]], mask_colors: set[int]) -> bool:
    """Return whether a `row` named "total" is a class, and not a spreadsheet footer with column sums or no color."""
    try:
        color = _parse_color(row[1:], "", row[0])
        column_sums = [sum(parse_number(other[column]) for other in rows if other is not row) for column in (1, 2, 3)]
    except ValueError:
        return False
    return color in mask_colors or (row is not rows[-1] and list(unpack_color(color)) != column_sums)


def _parse_color(channels: list[str], file_name: str, class_name: str) -> int:
    return int.from_bytes(bytes(_parse_integer(channel, 256, file_name, class_name) for channel in channels))


def read_label_colors(directory: DatasetDirectory, path: str) -> list[tuple[str, int | None]]:
    """Return the class name and packed color of each "R G B name" line. CVAT omits the color if it has none."""
    rows: list[tuple[str, int | None]] = []
    for line in read_lines(directory.get_path(path)):
        if match := re.fullmatch(r"(\d+)[\s,;]+(\d+)[\s,;]+(\d+)[\s,;]+(.+)", line):
            rows.append((normalize_class_name(match[4]), _parse_color(list(match.groups()[:3]), path, match[4])))
        elif not line.startswith("#"):
            rows.append((normalize_class_name(line), None))
    if len({color is None for _, color in rows}) > 1:
        invalid_line = next(label for label, color in rows if color is None)
        raise make_data_error(path, f"has the line '{invalid_line}'; expected 'RED GREEN BLUE name'. Fix or remove it.")
    return rows


def _read_labelmap_rows(directory: DatasetDirectory, path: str) -> list[list[str]]:
    """Return the [class name, R, G, B] rows of the file `path`. A list of names without colors yields no rows."""
    lines = [line.replace('"', "") for line in read_lines(directory.get_path(path))]
    matches = [(line, _LABELMAP_LINE.match(line)) for line in lines if ":" in line and not line.startswith("#")]
    rows = [
        [match[1], *re.split(r"[,;\t]", match[2])] if match else re.split(r"[:,;\t]", line) for line, match in matches
    ]
    if short_rows := [row for row in rows if len(row) < 4]:
        raise make_data_error(path, f"has a line for '{short_rows[0][0]}' that is not 'name:R,G,B'. Export it again.")
    return [row[:4] for row in rows]


def _read_value_names(directory: DatasetDirectory, mask_files: Iterable[str]) -> tuple[dict[int, str], str]:
    for name in directory.find_by_name("_classes.csv"):  # Roboflow's
        rows = read_csv_rows(directory, name, "pixelvalue", "class")
        rows = [row for row in rows if not _TOTAL_ROW.fullmatch(row[0] or row[1])]
        directory.mark_skipped([] if rows else [name], EMPTY_CLASS_LIST_REASON)
        value_names = {_parse_integer(value, 65536, name, label): normalize_class_name(label) for value, label in rows}
        return _add_background(value_names), name
    class_names, source = read_class_list(directory, "labelmap.txt")
    numbered_rows = [row for line in class_names if (row := NUMBERED_CLASS_PATTERN.fullmatch(line))]
    if class_names and len({row[1] for row in numbered_rows}) == len(class_names):
        return _add_background({int(row[1]): row[2] for row in numbered_rows}), source
    if not class_names and any(map(_VOC_MASK_PATH.search, mask_files)):
        class_names, source = ["background", *voc.CLASSES], "Pascal VOC"
    return dict(enumerate(name for name in class_names if name != "__ignore__")), source


def _add_background(class_names: dict[int, str]) -> dict[int, str]:
    return dict(sorted(({0: "background"} | class_names).items())) if class_names else {}

"""Assignment of images to splits, from list files or from directory names."""

import re
from itertools import zip_longest

from tercel.data.annotations import ImageRecord
from tercel.data.diagnostics import Diagnostics
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.file_index import FileIndex
from tercel.data.files.paths import find_wrapper_directory, get_parent, get_stem, infer_split, is_image
from tercel.utils.file_io import read_lines

_NUMERIC_ROW = re.compile(rb"^\W{0,3}\d+(\.0+)?(?:[ \t,;]++[-+\d.eE]++){4,}+[ \t,;]*(#.*)?$", re.MULTILINE)
_LIST_NAME = re.compile(
    r"(list[_-])?(trainval|train_val|train(ing)?|val(id|idation)?|test(ing)?)"
    r"[_-]?(\d+|list|set|split|files|names|ids|images)?"
)
_MAX_COLUMNS = 16


def find_split_lists(directory: DatasetDirectory, for_masks: bool) -> list[str]:
    """Return the split list files in `directory`. `for_masks` selects VOC's segmentation lists over its box lists."""
    candidates = [name for name in directory.other_files if name.lower().endswith((".txt", ".lst", ".list", ".csv"))]
    candidates = [name for name in candidates if _LIST_NAME.fullmatch(get_stem(name).lower())]
    names = [name for name in candidates if not name.lower().endswith(".csv")]
    csv_names = [name for name in candidates if name.lower().endswith(".csv")]
    if {"train", "val"} <= {infer_split(get_stem(name)) for name in csv_names}:  # train.csv alone is usually labels
        names += csv_names
    names = [name for name in names if "imagesets/" in name.lower() or not _is_label_file(directory, name)]
    return [name for name in names if not is_other_task_list(name, for_masks)]


def is_other_task_list(name: str, for_masks: bool) -> bool:
    """Return whether `name` is in a VOC ImageSets directory for a task other than the one that `for_masks` selects."""
    other_tasks = {"layout", "action", "main" if for_masks else "segmentation"}
    return "imagesets/" in name.lower() and get_parent(name).rpartition("/")[2].lower() in other_tasks


def _is_label_file(directory: DatasetDirectory, name: str) -> bool:
    """Return whether `name`, such as train.txt, contains the YOLO labels of an image such as train.jpg."""
    has_image = directory.index.has_stem(get_stem(name))
    return has_image and (has_numeric_rows(directory, name) or not directory.read_head(name).strip())


def has_numeric_rows(directory: DatasetDirectory, name: str) -> bool:
    """Return whether the text file `name` contains rows of numbers, as YOLO labels do."""
    return bool(_NUMERIC_ROW.search(directory.read_head(name).replace(b"\0", b"").replace(b"\r", b"\n")))


def split_list_line(line: str) -> list[str]:
    """Split `line` into paths at the separators that follow a file suffix, since a path may contain spaces."""
    return [part.strip("\"' ") for part in re.split(r"(?<=\.\w{3})\"?[\s,;]+|(?<=\.\w{4})\"?[\s,;]+", line) if part]


def assign_splits(
    records: list[ImageRecord], directory: DatasetDirectory, for_masks: bool, diagnostics: Diagnostics
) -> dict[str, list[int]]:
    """Return the indices into `records` of each split. Listed images that are missing are appended to `records`."""
    split_indices: dict[str, list[int]] = {}
    if directory.labels not in directory.other_files:  # a single annotation file is the training split
        for index, record in enumerate(records):
            for split in record.splits:
                split_indices.setdefault(split, []).append(index)
        split_indices = split_indices or _read_split_lists(records, directory, for_masks, diagnostics)
        listed_ids = {index for indices in split_indices.values() for index in indices}
        # Directory names define only the splits that neither the labels nor a list define.
        for split, indices in _infer_splits_from_directories(records).items() if len(listed_ids) < len(records) else ():
            if split not in split_indices:
                split_indices[split] = [index for index in indices if index not in listed_ids]
        split_indices = {split: indices for split, indices in split_indices.items() if indices}
    if (trainval_indices := split_indices.pop("trainval", None)) and "train" not in split_indices:
        split_indices["train"] = sorted(set(trainval_indices) - set(split_indices.get("val", ())))
    assigned_indices = {index for indices in split_indices.values() for index in indices}
    unassigned_indices = [index for index in range(len(records)) if index not in assigned_indices]
    if "train" in split_indices:
        unassigned_names = (records[index].name for index in unassigned_indices)
        diagnostics.add_warning("Labeled images in no split were omitted", unassigned_names)
    elif unassigned_indices:
        split_indices["train"] = unassigned_indices
    if "val" not in split_indices and directory.labels is None:
        val_directories = {name for name in directory.index.directories if infer_split(name) == "val"}
        directories = sorted(val_directories and val_directories - {get_parent(record.name) for record in records})
        diagnostics.add_warning("Directories of validation images that have no labels were omitted", directories)
    return {name: split_indices[name] for name in ("train", "val", "test") if split_indices.get(name)}


def _read_split_lists(
    records: list[ImageRecord], directory: DatasetDirectory, for_masks: bool, diagnostics: Diagnostics
) -> dict[str, list[int]]:
    list_files = find_split_lists(directory, for_masks)
    if not list_files:
        return {}
    record_indices = {record.name: index for index, record in enumerate(records)}
    label_index = FileIndex(list(record_indices))
    skip_index = FileIndex([name for name in directory.skipped if is_image(name)])
    split_indices: dict[str, dict[int, None]] = {}
    for name in list_files:
        references = _read_split_list(directory, name, diagnostics)
        references = [
            path for path in references if not skip_index.has_stem(get_stem(path)) or label_index.find_file(path, name)
        ]
        matches = [
            label_index.find_file(path, name) or label_index.find_file(path.removesuffix(".xml"), name)
            for path in references
        ]
        if not any(matches):
            diagnostics.add_warning("Split lists without a labeled image were not used", [name] * bool(references))
            continue
        split = split_indices.setdefault(infer_split(get_stem(name).lower().replace("list", "")) or "train", {})
        split.update(dict.fromkeys(record_indices[image] for image in matches if image))
        for reference in (reference for reference, image in zip(references, matches, strict=True) if not image):
            if directory.index.find_file(reference, name):
                diagnostics.add_warning("Listed images that have no labels were omitted", [f"{name} ({reference})"])
            else:
                split[len(records)] = None
                records.append(ImageRecord(reference, name, is_missing=True))
    return {split: sorted(indices) for split, indices in split_indices.items()}


def _read_split_list(directory: DatasetDirectory, name: str, diagnostics: Diagnostics) -> list[str]:
    """Return the image path on each line of `name`. In a table, use the column that matches the most images."""

    def is_image_name(reference: str) -> bool:
        base_name = reference.replace("\\", "/").rpartition("/")[2]
        return directory.index.has_stem(base_name) or directory.index.has_stem(get_stem(base_name))

    lines = [line for line in read_lines(directory.get_path(name)) if line.strip(',;\t"') and not line.startswith("#")]
    references = [split_list_line(line)[0] for line in lines]
    if not name.lower().endswith(".csv") and any(map(is_image_name, references)):
        return references
    raw_rows = (re.split(r"[,;\t|]" if re.search(r"[,;\t|]", line) else " ", line) for line in lines)
    rows = [[cell.strip("\"' ") for cell in row] for row in raw_rows]
    columns = zip_longest(*(row[:_MAX_COLUMNS] for row in rows), fillvalue="")
    column = max(columns, key=lambda cells: len(set(filter(is_image_name, cells))), default=())
    if not any(map(is_image_name, column)):
        return references
    cells = column if re.search(r"\d", column[0]) or is_image_name(column[0]) else column[1:]  # without the header
    unmatched_rows = (f"{name} ({cell})" for cell in cells if not is_image_name(cell))
    diagnostics.add_warning("Split list rows that refer to no image were not used", unmatched_rows)
    return list(filter(is_image_name, cells))


def _infer_splits_from_directories(records: list[ImageRecord]) -> dict[str, list[int]]:
    names = [record.annotation_file if record.is_missing else record.name for record in records]
    wrapper_directory = find_wrapper_directory(names)
    split_indices: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        if split := infer_split(get_parent(name.removeprefix(wrapper_directory))):
            split_indices.setdefault(split, []).append(index)
    return {} if list(split_indices) == ["train"] else split_indices  # "train" alone may be a class name

"""The report of unused files: every file of a dataset is either used or listed with a reason.

A listed file is unused if no reader accessed it, so the report includes files of unsupported types.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from itertools import count

from tercel.data.annotations import AnnotationTable
from tercel.data.diagnostics import Diagnostics
from tercel.data.discovery.split_assignment import is_other_task_list
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.listing import GENERATED, HIDDEN
from tercel.data.files.paths import get_parent, get_stem, infer_split, is_image
from tercel.errors import format_list

DOCUMENTATION = "Documentation, scripts and caches"
REDUNDANT_CLASS_LIST = "Class lists that repeat the classes of the labels"
OTHER_TASK_LISTS = "Pascal VOC's lists for single classes and other tasks"
OTHER_ENCODINGS = "Other encodings of the same labels"
ALTERNATIVE_LABELS = "Labels for"
"""The prefix of the reason for unselected labels. The flag that selects them is appended."""
NOT_SELECTED = "Files outside the selected labels"
UNUSABLE = "Images that cannot be used, and their label files"

_EXPECTED_REASONS = {HIDDEN, GENERATED, DOCUMENTATION, NOT_SELECTED, UNUSABLE}
_EXPECTED_REASONS |= {REDUNDANT_CLASS_LIST, OTHER_TASK_LISTS, OTHER_ENCODINGS}
"""Reasons that produce no warning, because no data is lost or another diagnostic covers the files."""
_DOCUMENTATION_NAME = re.compile(
    r"(readme|licen[cs]e|copying|citation|changelog|requirements)\b.*|thumbs\.db|desktop\.ini"
    r"|.*\.(md|rst|pdf|html?|py|ipynb|sh|bat|cache|url|bib)"
)
_CLASS_LIST_NAME = re.compile(r"class|categor|label.?(map|list|name|colou?r)|palette|legend|names|^(labels|notes)\.")
_SPLIT_LIST_NAME = re.compile(r"split|fold|partition|^(dev|eval|holdout)\.")


def report_unused_files(
    directory: DatasetDirectory, table: AnnotationTable, split_indices: dict[str, list[int]], diagnostics: Diagnostics
) -> None:
    """Set `diagnostics.unused_files`, and add one warning per reason that is neither expected nor already reported.

    `split_indices` maps each split name to indices into `table.records`.
    """
    records = [table.records[index] for indices in split_indices.values() for index in indices]
    used_names = {name for record in records if not record.error for name in (record.name, record.annotation_file)}
    known_reasons = {location: problem.message for problem in diagnostics for location in problem.places}
    for record in table.records:
        if reason := UNUSABLE if record.error else known_reasons.get(record.name):
            known_reasons.update({record.name: reason, record.annotation_file: reason})
    silent_reasons = _EXPECTED_REASONS | set(known_reasons.values())
    known_reasons |= directory.skipped
    unused_by_reason = defaultdict(list)
    get_reason = _make_file_classifier(directory, table, has_splits=len(split_indices) > 1)
    for name in (*directory.listing.names, *directory.listing.skipped):
        if name not in used_names and (reason := known_reasons.get(name) or get_reason(name)):
            unused_by_reason[reason].append(name)
    diagnostics.unused_files = {reason: sorted(names) for reason, names in unused_by_reason.items()}
    for reason, names in diagnostics.unused_files.items():
        if reason in (GENERATED, NOT_SELECTED) or reason.startswith(ALTERNATIVE_LABELS):
            examples = format_list(_interleave_groups(names), 3)
            diagnostics.notes.append(f"{reason} were not used ({len(names):,}): {examples}")
        elif reason not in silent_reasons:
            diagnostics.add_warning(f"{reason} were not used", _interleave_groups(names))


def _make_file_classifier(
    directory: DatasetDirectory, table: AnnotationTable, has_splits: bool
) -> Callable[[str], str | None]:
    """Return a function that maps a file name to the reason why it is unused, or to None if a reader accessed it."""
    class_names = {name.encode() for name in table.classes}

    def get_reason(name: str) -> str | None:
        base_name = name.rpartition("/")[2].lower()
        if name in directory.accessed:
            return None
        if is_image(name):
            return NOT_SELECTED if directory.labels else "Images that the labels do not refer to"
        if _DOCUMENTATION_NAME.fullmatch(base_name):
            return DOCUMENTATION
        if directory.index.has_stem(get_stem(name)):
            return NOT_SELECTED if directory.labels else "Per-image files that are not in the selected label format"
        if _CLASS_LIST_NAME.search(base_name):
            content = directory.read_head(name)
            is_redundant = all(label in content and not label.isdigit() for label in class_names)
            return REDUNDANT_CLASS_LIST if is_redundant else "Class lists whose name or layout is not supported"
        if not directory.is_in_label_scope(name):
            return NOT_SELECTED
        is_per_class = "imagesets/main/" in name.lower() and base_name.rpartition("_")[0].encode() in class_names
        if is_per_class or is_other_task_list(name, table.is_from_masks):
            return OTHER_TASK_LISTS if has_splits else "Split lists for other tasks"
        if infer_split(base_name) or _SPLIT_LIST_NAME.search(base_name):
            return "Split lists and per-split files that are unsupported, or overridden by the splits in the labels,"
        return "Files that are neither images nor labels of the selected format"

    return get_reason


def _interleave_groups(names: list[str]) -> list[str]:
    """Order `names` round-robin by (directory, suffix), so that the logged examples cover different groups."""
    group_counters: dict[tuple[str, str], count[int]] = defaultdict(count)
    index_in_group = {name: next(group_counters[get_parent(name), name.rpartition(".")[2]]) for name in names}
    return sorted(names, key=index_in_group.__getitem__)

"""Semantic masks, in which each pixel holds its class as an index, a palette index or a color."""

from collections import Counter
from functools import partial

from tercel.data.annotations import AnnotationSource, AnnotationTable, ImageRecord
from tercel.data.files.directory import DatasetDirectory
from tercel.data.readers import mask_files
from tercel.data.readers.base import MaskPair, ReadContext, build_sources
from tercel.data.readers.class_mapping import ClassMapping, count_pixels, find_class_mapping
from tercel.data.readers.common import NO_MASK_MESSAGE, create_records, resolve_pairs
from tercel.data.readers.mask_files import GRAY, MaskSummary, check_single_page_image, read_mask_values, unpack_color
from tercel.data.readers.mask_pairs import find_mask_pairs, get_additional_masks
from tercel.drawing import get_color
from tercel.errors import TercelError, format_list
from tercel.tasks import SEMANTIC, Task


def find_sources(directory: DatasetDirectory, task: Task | None) -> list[AnnotationSource]:
    pairs = find_mask_pairs(directory, SEMANTIC, task)
    return build_sources("masks", ("semantic",), read_class_masks, directory, pairs)


def read_class_masks(
    context: ReadContext, pairs: list[MaskPair], mapping: ClassMapping | None = None
) -> AnnotationTable:
    """Read (image, mask) `pairs`. The default `mapping` comes from a class list file, else from the masks."""
    directory, diagnostics = context.directory, context.diagnostics
    records = create_records(pairs)
    summaries = {}
    summary_results = mask_files.summarize_masks(directory, [mask for _, mask in pairs], context.config.max_megapixels)
    for record, summary_or_error in zip(records, summary_results, strict=True):
        try:
            summaries[record] = _merge_summary(context, record, summary_or_error)
            record.size = summaries[record].size
        except TercelError as error:
            record.label_error = str(error)
    summary_by_file = {record.annotation_file: summary for record, summary in summaries.items()}
    mapping = mapping or find_class_mapping(directory, summary_by_file, context.config.ignore)
    total_counts: Counter[int] = Counter()
    for record, summary in summaries.items():
        mask_file, counts = record.annotation_file, count_pixels(summary, mapping.by_color)
        if unknown_values := counts.keys() - mapping.names.keys() - mapping.void_values:
            record.label_error = _format_unknown_values(mask_file, unknown_values, summary, mapping)
        else:
            additional_paths = get_additional_masks(directory, mask_file)
            record.read_label_map = partial(mapping.read_label_map, directory.get_path(mask_file), additional_paths)
            total_counts.update(counts)
    diagnostics.notes.append(_format_pixel_fractions(total_counts, mapping))
    if any(summary.page_count > 1 for summary in summaries.values()):
        diagnostics.notes.append("Each page of a multi-page mask is read as one class: page k (1-based) has value k.")
    diagnostics.add_warning(NO_MASK_MESSAGE, resolve_pairs(directory, records))
    palette = {value: color for summary in summaries.values() for value, color in (summary.palette or {}).items()}
    colors = [_get_class_color(index, value, mapping, palette) for index, value in enumerate(mapping.names)]
    classes, class_ids = list(mapping.names.values()), list(range(len(colors)) if mapping.by_color else mapping.names)
    return AnnotationTable(
        records, classes, category_ids=class_ids, colors=colors, is_from_masks=True, is_semantic=True
    )


def _merge_summary(context: ReadContext, record: ImageRecord, summary: MaskSummary | TercelError) -> MaskSummary:
    """Return `summary`, extended by the additional masks of `record`. Raise `summary` if it is an error."""
    directory = context.directory
    if isinstance(summary, TercelError):
        raise summary
    if summary.page_count > 1:
        check_single_page_image(directory, record)
    if additional_paths := get_additional_masks(directory, record.annotation_file):
        path = directory.get_path(record.annotation_file)
        return mask_files.summarize_mask(*read_mask_values(path, context.config.max_megapixels, additional_paths))
    return summary


def _get_class_color(index: int, value: int, mapping: ClassMapping, palette: dict[int, int]) -> tuple[int, int, int]:
    """Return the color of `value` in the masks, or the default color of class `index` if the masks are grayscale."""
    if mapping.by_color or palette.get(value, value * GRAY) != value * GRAY:
        return unpack_color(value if mapping.by_color else palette[value])
    return get_color(index) if value else (0, 0, 0)


def _format_unknown_values(path: str, unknown_values: set[int], summary: MaskSummary, mapping: ClassMapping) -> str:
    value_text = format_list([mapping.format_value(value) for value in sorted(unknown_values)], 8)
    if summary.is_lossy:
        return f"{path} is a JPEG, whose compression has changed its pixel values: {value_text}. Export masks as PNG."
    if mapping.source:
        return f"{path} has values that {mapping.source} does not list: {value_text}. Add them, or pass --ignore VALUE."
    remedy = "Resize masks with nearest-neighbor interpolation; if the values are classes, list all classes"
    return f"{path} has unexpected values in isolated pixels or on edges: {value_text}. {remedy} in classes.txt."


def _format_pixel_fractions(total_counts: Counter[int], mapping: ClassMapping) -> str:
    def format_fraction(value: int) -> str:
        class_name = mapping.names.get(value, "void")
        name_suffix = "" if class_name == mapping.format_value(value) else f" ({class_name})"
        return f"{mapping.format_value(value)}{name_suffix} {total_counts[value] / total_counts.total():.1%}"

    hint = "" if total_counts.keys() & mapping.void_values else " If a value is void, pass --ignore VALUE."
    fractions = format_list([format_fraction(value) for value in sorted(total_counts)], 40)
    return f"Pixel fraction of each mask value: {fractions}.{hint}"

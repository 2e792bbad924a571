"""Assignment of Label Studio regions to images. Exports name each region's Image tag, but not the tag's field."""

import re
from collections.abc import Sequence
from typing import Any

from tercel.data.files.paths import is_image, normalize_words
from tercel.data.readers.base import ReadContext, make_data_error
from tercel.errors import format_list, make_unknown_choice_error

ImagePaths = dict[tuple[str, int], str]
"""The image paths of a task, by field and by index within the field."""

_GENERIC_WORDS = {"image", "img", "url", "label", "labels"}


def find_images(data: dict[str, Any]) -> ImagePaths:
    """Return the image paths in `data`. A field holds a path, a path list (`valueList`) or dicts (Repeater)."""
    paths: ImagePaths = {}
    for field, value in data.items():
        for index, element in enumerate(value if isinstance(value, list) else [value]):
            for text in element.values() if isinstance(element, dict) else [element]:
                if isinstance(text, str) and (is_image(text) or is_image(text.partition("?")[0])):
                    paths.setdefault((field, index), text)
    return paths


def map_tags_to_fields(
    context: ReadContext, tags: dict[str, Any], has_image_tags: bool, images: Sequence[ImagePaths], file_name: str
) -> dict[str, str]:
    """Return the task field of each tag.

    Args:
        context: The dataset's files, and the TAG=FIELD pairs of `--image-fields`.
        tags: The tags of all regions, each with its `source` ("$field"), which only old exports have.
        has_image_tags: Whether `tags` are Image tags, which show different images, or the controls of JSON-MIN.
        images: The image paths of each task.
        file_name: The export file.

    Raises:
        DataError: If a tag cannot be matched to exactly one field.
    """
    example_paths = {field: path for paths in images for (field, _), path in paths.items()}
    if len(example_paths) < 2 or not any(len({field for field, _ in paths}) > 1 for paths in images):
        return dict.fromkeys(tags, next(iter(example_paths), ""))
    field_by_tag = {tag: field for tag, _, field in (pair.partition("=") for pair in context.config.image_fields)}
    for field in field_by_tag.values():
        if field not in example_paths:
            remedy = f"Each FIELD in --image-fields must be one of: {format_list(list(example_paths), 20)}."
            raise make_unknown_choice_error("image_fields", field, example_paths, remedy)
    for tag, source in tags.items():
        if tag not in field_by_tag and (match := _match_field(tag, str(source).removeprefix("$"), list(example_paths))):
            field_by_tag[tag] = match
    unmatched_tags = [tag for tag in tags if tag not in field_by_tag]
    candidates = [field for field in example_paths if field not in field_by_tag.values()]
    if len(candidates) > 1:  # a thumbnail or a reference image is often not in the export
        index = context.directory.index
        candidates = [field for field in candidates if index.find_file(example_paths[field], file_name)] or candidates
    if len(candidates) > 1 and not field_by_tag:
        candidates = [field for field in candidates if not _split_words(field)] or candidates
    if unmatched_tags and (len(candidates) != 1 or (has_image_tags and len(unmatched_tags) > 1)):
        problem = f"has tasks with several images ({format_list(list(example_paths))}), and does not record the field"
        remedy = "Pass --image-fields TAG=FIELD for each tag."
        raise make_data_error(file_name, f"{problem} of {format_list([*map(repr, unmatched_tags)])}.", remedy)
    return {tag: field_by_tag.get(tag) or candidates[0] for tag in tags}


def get_image_key(tag: str, item_index: Any, field_by_tag: dict[str, str], paths: ImagePaths) -> tuple[str, int]:
    """Return the (field, index) key in `paths` for `tag`. The index is `item_index`, or a tag suffix as in page_0."""
    if len(paths) == 1 and len(set(field_by_tag.values())) == 1 and not item_index:
        return next(iter(paths))
    if isinstance(item_index, int):
        return field_by_tag[tag], item_index
    index_match = re.search(r"\d+$", tag)
    return field_by_tag[tag], int(index_match[0]) if index_match and (field_by_tag[tag], 1) in paths else 0


def _match_field(tag: str, source: str, fields: list[str]) -> str | None:
    """Return the field that `source` or `tag` names, or the only one whose non-generic words are all in `tag`."""
    if exact_match := next((name for name in (source, tag) if name in fields), None):
        return exact_match
    numbers = [word for field in fields for word in _split_words(field) if word.isdecimal()]
    matches = [field for field in fields if _split_words(field) and _split_words(field) <= _split_words(tag)]
    # With 0-based field numbers, a 1-based tag would match the next image.
    return matches[0] if len(matches) == 1 and "0" not in numbers else None


def _split_words(identifier: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", normalize_words(identifier))) - _GENERIC_WORDS

"""Detection of JSON annotation formats from the first bytes of a file, so that each file is parsed only once."""

import codecs
import re
from weakref import WeakKeyDictionary

from tercel.data.files.directory import DatasetDirectory

_detected_formats: WeakKeyDictionary[DatasetDirectory, dict[str, str | None]] = WeakKeyDictionary()


def find_json_files(directory: DatasetDirectory, format_name: str | None) -> list[str]:
    """Return the JSON files of `format_name` in `directory`. None selects the files of no known format."""
    if directory not in _detected_formats:
        json_files = directory.find_label_files(".json")
        _detected_formats[directory] = {name: _detect_format(directory.read_head(name)) for name in json_files}
    return [name for name, detected_format in _detected_formats[directory].items() if detected_format == format_name]


def _detect_format(header_bytes: bytes) -> str | None:
    header_bytes = header_bytes.removeprefix(codecs.BOM_UTF8).lstrip()

    def has_key(*keys: str) -> bool:
        return any(re.search(rb'"%s"\s*:' % key.encode(), header_bytes) for key in keys)

    if header_bytes.startswith(b"["):
        has_tasks = has_key("annotations") and has_key("data", "result")  # CreateML has "annotations" too
        return "label-studio" if has_tasks or has_key("original_width", "was_cancelled", "annotation_id") else None
    if has_key("shapes", "imagePath", "imageData"):
        return "labelme"
    has_via_key = has_key("_via_settings", "_via_img_metadata", "shape_attributes")
    if has_via_key or (has_key("regions") and has_key("filename")):
        return "via"
    # A short file with only categories is Label Studio's notes.json; in a long one, other keys may follow the header.
    is_coco = has_key("images", "annotations") or (has_key("categories", "licenses") and len(header_bytes) > 60_000)
    return "coco" if is_coco else None

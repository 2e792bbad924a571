"""Selection of the region attribute that holds the class, for tools with user-defined attributes."""

import re
from collections import Counter, defaultdict
from typing import Any

from tercel.data.diagnostics import Diagnostics
from tercel.errors import format_list, make_unknown_choice_error

_CLASS_KEYWORDS = re.compile(r"class|label|categor|type|name|object|species|kind", re.IGNORECASE)


def choose_class_attribute(regions: list[dict[str, str]], class_attribute: str | None, diagnostics: Diagnostics) -> str:
    """Return `class_attribute` if set, else the attribute name in `regions` that most likely holds the class."""
    value_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for region_attributes in regions:
        for key, value in region_attributes.items():
            value_counts[key][value] += 1
    if class_attribute is not None and class_attribute not in value_counts:
        remedy = f"Set --class-attribute to one of: {format_list(list(value_counts), 20)}."
        raise make_unknown_choice_error("class_attribute", class_attribute, value_counts, remedy)

    def rank_attribute(key: str) -> tuple[Any, ...]:
        total_count, distinct_count = value_counts[key].total(), len(value_counts[key])
        is_exact_match = key.lower() in ("class", "label", "category")
        has_repeats = distinct_count < total_count or total_count < 4
        has_keyword = bool(_CLASS_KEYWORDS.search(key))
        return 2 * total_count > len(regions), is_exact_match, has_repeats, has_keyword, total_count, distinct_count

    key = class_attribute or max(value_counts, key=rank_attribute, default="")
    if len(value_counts) > 1 and class_attribute is None:
        other_keys = ", ".join(sorted(value_counts.keys() - {key}))
        diagnostics.notes.append(f"The class attribute is '{key}'; --class-attribute selects another: {other_keys}.")
    return key

"""String operations on the file names of a dataset, which are relative paths with forward slashes."""

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile

from tercel.data.imaging import image_io

_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:mini)?(train[_ -]?val|train|val|test)(?:ing|id|idation)?"
    r"(?:annot|set|data|images?|imgs?|labels?|masks?)?(?![a-z])"
)
_EXACT_SPLIT_NAME = re.compile(r"(train(ing)?|val(id|idation)?|test(ing)?)\d*")
_MASK_WORD = re.compile(r"mask|annot|label|(?<![a-z])(seg|gt|ann|inst)|truth")


def normalize_class_name(text: object) -> str:
    """Return `text` in Unicode NFC without surrounding whitespace, or "object" if it is empty or None."""
    name = unicodedata.normalize("NFC", "" if text is None else str(text)).replace("\xa0", " ")
    return name.strip(" \t\r\n\0\u200b\u3000") or "object"


def normalize_words(text: str) -> str:
    """Return `text` in lower case, with spaces between camelCase words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()


@lru_cache(4096)
def infer_split(path: str) -> str | None:
    """Return the split (train, val, test or trainval) of the deepest component of `path` that names exactly one."""
    for part in reversed(path.split("/")):
        split_names = {re.sub(r"[_ -]", "", word) for word in _SPLIT_WORD.findall(normalize_words(part))}
        if len(split_names) == 1:
            return split_names.pop()
    return None


def infer_splits(path: str) -> tuple[str, ...]:
    """Return `infer_split(path)` as a tuple of zero or one names, for `ImageRecord.splits`."""
    return (split,) if (split := infer_split(path)) else ()


def has_mask_keyword(text: str) -> bool:
    return bool(_MASK_WORD.search(normalize_words(text)))


def get_parent(name: str) -> str:
    return name.rpartition("/")[0]


def get_stem(name: str) -> str:
    base_name = name.rpartition("/")[2]
    return base_name.rpartition(".")[0] or base_name


def casefold_name(text: str) -> str:
    """Case-fold and NFC-normalize `text`, as Windows and macOS do when they compare file names."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).casefold()


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in image_io.IMAGE_SUFFIXES


def count_common_prefix(*paths: Sequence[str]) -> int:
    """Return the number of leading components that all `paths` have in common."""
    return sum(1 for _ in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))


def find_wrapper_directory(names: Iterable[str]) -> str:
    """Return the common parent directory of `names`, with a trailing slash, or "".

    The result ends before the first component that equals a split name, such as test/ but not my_test_project/.
    """
    paths = [directory.split("/") for directory in set(map(get_parent, names))] or [[]]
    common_parts = filter(None, paths[0][: count_common_prefix(*paths)])
    wrapper_parts = takewhile(lambda part: not _EXACT_SPLIT_NAME.fullmatch(part.lower()), common_parts)
    return "".join(f"{part}/" for part in wrapper_parts)


def make_unique_stems(names: list[str]) -> list[str]:
    """Return `names` without suffixes. Append a number to stems that collide on a case-insensitive file system."""
    stem_counts: Counter[str] = Counter()
    stems = []
    for base_name in (posixpath.splitext(name)[0] for name in names):
        stem = base_name
        while casefold_name(stem) in stem_counts:
            stem_counts[casefold_name(base_name)] += 1
            stem = f"{base_name}-{stem_counts[casefold_name(base_name)]}"
        stem_counts[casefold_name(stem)] += 1
        stems.append(stem)
    return stems

"""Resolution of the image paths in label files, which were often written on another machine.

Paths are looked up only among the listed files of the dataset, so they cannot refer to a file outside it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from urllib.parse import unquote

from tercel.data.files import paths
from tercel.data.files.paths import casefold_name, get_parent, get_stem, infer_split, is_image
from tercel.errors import DataError, format_list

_UPLOAD_PREFIX = re.compile(r"(?:^|(?<=/))[0-9a-f]{8}(?:-|__)(?=[^/]+$)")
"""The prefix that Label Studio adds to the names of uploaded files."""
_MIN_INDEXED_CANDIDATES = 32
"""With at least this many files of one stem, candidates are first narrowed by directory name."""
_MASK_FILE = re.compile(r"(^|/)(\w*masks|mask|segmentation(class|object)\w*|gt|ground.?truth)/.*\.(png|bmp|gif|tiff?)$")


class FileIndex:
    """An index of relative file paths by base name and by stem."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._by_base_name: dict[str, str | None] = {}
        """The value is None if several files have the base name."""
        for name in names:
            base_name = name.rpartition("/")[2]
            self._by_base_name[base_name] = None if base_name in self._by_base_name else name
        self.directories = set(map(get_parent, names))
        self._directory_names = {casefold_name(directory.rpartition("/")[2]) for directory in self.directories}
        self._splits = {infer_split(directory) for directory in self.directories}
        self._has_non_masks = not all(_MASK_FILE.search(name.lower()) for name in names)
        self._by_stem_and_ancestor: dict[str, dict[str, list[str]]] = {}
        """The files of a stem, by the name of each of their ancestor directories. Filled on demand."""

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        by_stem = defaultdict(list)
        for name in self._names:
            by_stem[casefold_name(get_stem(name))].append(name)
        return by_stem

    @cached_property
    def _by_upload_stem(self) -> dict[str, list[str]]:
        """The files by their stem in Label Studio, which replaces spaces with _ and drops punctuation and accents."""
        by_stem = defaultdict(list)
        for name in self._names:
            variants = get_stem(name), casefold_name(get_stem(name))
            for key in {casefold_name(re.sub(r"[^-\w.]", "", stem.lstrip().replace(" ", "_"))) for stem in variants}:
                by_stem[key].append(name)
        return by_stem

    def _get_candidates(self, stem: str, is_upload: bool) -> list[str]:
        return (self._by_upload_stem.get(stem) if is_upload else None) or self._by_stem.get(stem, [])

    def has_stem(self, stem: str) -> bool:
        return any(self._get_candidates(casefold_name(path), is_upload) for path, is_upload in _iterate_variants(stem))

    def find_file(self, reference: str, label_file: str) -> str | None:
        """Return the file that the path `reference` in `label_file` refers to. `reference` may lack its suffix."""
        if infer_split(get_parent(label_file)) not in (None, infer_split(label_file)):
            base_name = reference.replace("\\", "/").rpartition("/")[2]
            if casefold_name(get_stem(label_file)) in (casefold_name(base_name), casefold_name(get_stem(base_name))):
                label_file = f"{get_parent(label_file)}/"  # a stem that equals the image's does not imply a split
        if (name := self._by_base_name.get(reference)) and infer_split(get_parent(name)) == infer_split(label_file):
            return name
        for path, is_upload in _iterate_variants(reference.strip()):
            directory, _, base_name = path.rpartition("/")
            stem = casefold_name(get_stem(base_name) if is_image(base_name) else base_name)
            if candidates := self._get_candidates(stem, is_upload):
                if is_upload and len({casefold_name(get_stem(name)) for name in candidates}) > 1:
                    raise _make_ambiguity_error(label_file, base_name, candidates, "Use the original file name.")
                stem, context = (
                    casefold_name(get_stem(candidates[0])),
                    (casefold_name(directory), base_name, label_file),
                )
                needs_narrowing = len(candidates) >= _MIN_INDEXED_CANDIDATES
                subset = self._narrow_candidates(stem, f"{directory}/{label_file}") if needs_narrowing else None
                return (subset and self._select_best(subset, *context)) or self._select_best(candidates, *context)
        return None

    def _narrow_candidates(self, stem: str, path: str) -> list[str]:
        """Return the files of `stem` that share a directory name with `path`.

        Directory names that occur in more than sqrt(N) of the N files of `stem` are ignored.
        """
        candidates = self._by_stem[stem]
        if (by_ancestor := self._by_stem_and_ancestor.get(stem)) is None:
            by_ancestor = self._by_stem_and_ancestor[stem] = defaultdict(list)
            for name in candidates:
                for part in set(casefold_name(get_parent(name)).split("/")):
                    by_ancestor[part].append(name)
        groups = (by_ancestor.get(part, []) for part in casefold_name(get_parent(path)).split("/") if part)
        return sorted({name for group in groups if len(group) ** 2 <= len(candidates) for name in group})

    def _select_best(self, names: list[str], directory: str, base_name: str, label_file: str) -> str | None:
        directory_name, label_split = directory.rpartition("/")[2], infer_split(label_file)
        if directory_name and directory_name in self._directory_names:  # the reference specifies the directory
            names = [name for name in names if casefold_name(get_parent(name)).rpartition("/")[2] == directory_name]
        elif label_split and label_split != "trainval" and label_split in self._splits:
            names = [name for name in names if infer_split(get_parent(name)) in (label_split, None, "trainval")]
        if self._has_non_masks:  # a reference to a missing image must not resolve to its mask
            names = [name for name in names if name.endswith(f"/{base_name}") or not _MASK_FILE.search(name.lower())]
        if len(names) < 2:
            return names[0] if names else None
        scores = [_score_candidate(name, directory, base_name, label_file) for name in names]
        max_score = max(scores)
        best_names = [name for name, score in zip(names, scores, strict=True) if score == max_score]
        if len(best_names) > 1:
            remedy = "Add its directory to the path, or remove the duplicates."
            raise _make_ambiguity_error(label_file, base_name, best_names, remedy)
        return best_names[0]


def _make_ambiguity_error(label_file: str, base_name: str, candidates: list[str], remedy: str) -> DataError:
    message = f"{label_file} refers to the image '{base_name}', which could be any of {format_list(candidates)}."
    return DataError(f"{message} {remedy}", parameter="data", value=label_file)


def _score_candidate(name: str, directory: str, base_name: str, label_file: str) -> tuple[int, ...]:
    """Return the sort key of `name`: its match with `base_name`, then `directory`, then proximity to `label_file`."""
    parts, label_parts = casefold_name(name).split("/")[:-1], casefold_name(label_file).split("/")[:-1]
    return (
        casefold_name(name.rpartition("/")[2]) == casefold_name(base_name),
        paths.count_common_prefix(parts[::-1], directory.split("/")[::-1]),
        infer_split(get_parent(name)) == infer_split(label_file) and infer_split(label_file) is not None,
        paths.count_common_prefix(parts, label_parts),
        len(set(parts) & set(label_parts)),
        not paths.has_mask_keyword(get_parent(name)) and "segmentation" not in name.lower(),
        any(part in ("images", "jpegimages") for part in parts),
        parts == label_parts,
        get_stem(name) == (get_stem(base_name) if is_image(base_name) else base_name),
    )


def _iterate_variants(reference: str) -> Iterator[tuple[str, bool]]:
    """Yield (path, is_upload) for `reference`: literal, URL-decoded, and without Label Studio's upload prefix."""
    yield reference.replace("\\", "/"), False
    unquoted_path = unquote(reference.rpartition("?d=")[2].partition("?")[0]).replace("\\", "/")
    yield unquoted_path, False
    unprefixed_path = _UPLOAD_PREFIX.sub("", unquoted_path)
    yield unprefixed_path, unprefixed_path != unquoted_path or "/upload/" in unprefixed_path


def find_mispaired_labels(pairs: Iterable[tuple[str, str]]) -> set[str]:
    """Return the label files in (label file, image) `pairs` that resolved to an unrelated image with the same stem.

    Frame numbers often restart in each directory. A label file whose image is missing then resolves to an image in a
    directory that is paired with a different label directory.
    """
    rows = [(label, get_parent(label), get_parent(image)) for label, image in pairs]
    counts = Counter((label_parent, image_parent) for _, label_parent, image_parent in rows)
    scores = {pair: (count, _score_candidate(f"{pair[1]}/", "", "", f"{pair[0]}/")) for pair, count in counts.items()}
    pairing = dict(sorted(scores, key=scores.__getitem__))
    parents = set(pairing.values())
    return {
        label for label, parent, image_parent in rows if image_parent != pairing[parent] and image_parent in parents
    }

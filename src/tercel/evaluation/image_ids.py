"""The mapping of a results file's image keys to a split and its images. Names and ids often repeat between splits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from tercel.data.dataset import Dataset
from tercel.data.files.file_index import FileIndex
from tercel.data.files.paths import get_parent, get_stem, infer_split
from tercel.data.split import Split
from tercel.errors import TercelError, format_list
from tercel.evaluation import evidence
from tercel.evaluation.evidence import MIN_GAIN_TO_OVERRIDE, Agreement, make_results_error
from tercel.evaluation.overlaps import Indices
from tercel.structures.fields import Array
from tercel.utils.console import log

ImageKey = tuple[str | None, str]
"""A result's `file_name` and `image_id`."""
_Lookup = Callable[[ImageKey], int | None]


@dataclass(frozen=True, eq=False)
class ImageMapping:
    """A candidate mapping from the image keys of N detections to the image indices of one split."""

    split_name: str
    images: Indices
    """(N,) indices into the split; -1 for an image that was excluded as unusable."""
    gt_indices: Indices
    """(N,) the class-agnostic match of each detection, or -1."""
    agreement: Agreement
    description: str = ""


class ImageMapper:
    """Maps the image `keys` of the results file at `path` to `dataset`, using `boxes` and `scores` as evidence."""

    def __init__(self, path: Path, dataset: Dataset, keys: Sequence[ImageKey], boxes: Array, scores: Array) -> None:
        self._path, self._dataset, self._boxes, self._scores = path, dataset, boxes, scores
        key_indices: dict[ImageKey, int] = {}
        self._key_indices = np.array([key_indices.setdefault(key, len(key_indices)) for key in keys], int)
        self._keys = list(key_indices)
        self._get_lookup = cache(lambda split_name: _make_lookup(dataset[split_name], path.name))

    def select_mapping(self, requested_split: str | None, infer_ids: bool) -> ImageMapping:
        """Return the `ImageMapping` consistent with `keys` and `boxes`. Raise `DataError` if none or several are."""
        default_split = self._dataset.split_to_score(requested_split)
        other_splits = [name for name in self._dataset if name != default_split] if infer_ids and self._keys else []
        split_names = [default_split] if requested_split else [default_split, *other_splits]
        mappings = list(self._iterate_literal_mappings(split_names))
        is_agreement_low = infer_ids and all(mapping.agreement.fraction <= 0.5 for mapping in mappings)
        if is_agreement_low and (renumbering := self._find_renumbering(split_names, mappings)):
            finding = f"The image_id values in {self._path} are {renumbering.description}, based on the boxes."
            action = f"Scoring the {renumbering.split_name} split with that numbering; --no-infer-ids disables this."
            log.warning(f"{finding} {action}")
            return renumbering
        if not mappings:
            lookup, root = self._get_lookup(default_split), self._dataset.root
            unknown_keys = [key[0] or key[1] for key in self._keys if lookup(key) is None]
            problem = f"{self._path} has results for images absent from the {default_split} split of {root}"
            remedy = "Pass the matching annotations, select the split with --split, or add each result's file_name."
            raise make_results_error(self._path, f"{problem}: {format_list(unknown_keys)}. {remedy}")
        mapping = self._select_split(mappings)
        if len(mappings) > 1 or mapping.split_name != default_split:
            log.info(f"Scoring the {mapping.split_name} split, which matches the results. --split selects another.")
        if infer_ids and mapping.agreement.fraction < 0.1:
            self._check_assignment(mapping, other_splits if requested_split else [])
        return mapping

    def _make_mapping(self, split_name: str, lookup: _Lookup, description: str = "") -> ImageMapping | None:
        """Return the mapping of the keys to the split `split_name`, or None unless `lookup` resolves every key."""
        indices = []
        for key in self._keys:
            if (index := lookup(key)) is None:
                return None
            indices.append(index if index < len(self._dataset[split_name]) else -1)
        images = np.array(indices, int)[self._key_indices]
        return ImageMapping(split_name, images, *self._locate_detections(split_name, images), description)

    def _locate_detections(self, split_name: str, images: Indices) -> tuple[Indices, Agreement]:
        return evidence.locate_detections(self._dataset[split_name], images, self._boxes, self._scores)

    def _iterate_literal_mappings(self, split_names: list[str]) -> Iterator[ImageMapping]:
        for name in split_names:
            with suppress(TercelError):  # A file name is ambiguous within this split.
                if mapping := self._make_mapping(name, self._get_lookup(name)):
                    yield mapping

    def _find_renumbering(self, split_names: list[str], literal_mappings: list[ImageMapping]) -> ImageMapping | None:
        """Return an image numbering whose boxes match significantly more objects than `literal_mappings` and chance."""
        if not self._keys or not all(name is None and image_id.isdecimal() for name, image_id in self._keys):
            return None
        candidates = []
        for name in split_names:
            for description, lookup in _iterate_numberings(self._dataset[name], self._get_lookup(name)):
                if candidate := self._make_mapping(name, partial(_look_up_id, lookup), description):
                    candidates.append(candidate)
        if not (best_match := max(candidates, key=lambda mapping: mapping.agreement.count, default=None)):
            return None
        image_count = max(len(self._dataset[best_match.split_name]), 1)
        _, chance_agreement = self._locate_detections(
            best_match.split_name, (best_match.images + image_count // 2) % image_count
        )
        agreement, baselines = best_match.agreement, [mapping.agreement for mapping in literal_mappings]
        is_significant = all(agreement.is_better_than(other, MIN_GAIN_TO_OVERRIDE) for other in baselines)
        has_double_count = all(agreement.count >= 2 * other.count for other in baselines)
        return (
            best_match if agreement.is_better_than(chance_agreement) and is_significant and has_double_count else None
        )

    def _select_split(self, mappings: list[ImageMapping]) -> ImageMapping:
        """Select one of `mappings` by the directories in `file_name`, then box agreement, then the smallest split."""
        named_splits = {infer_split(get_parent((name or "").replace("\\", "/"))) for name, _ in self._keys}
        mappings = [mapping for mapping in mappings if named_splits == {mapping.split_name}] or mappings
        best_match = max(mappings, key=lambda mapping: mapping.agreement.count)
        mappings = [mapping for mapping in mappings if not best_match.agreement.is_better_than(mapping.agreement)]
        image_count = min(len(self._dataset[mapping.split_name]) for mapping in mappings)
        mappings = [mapping for mapping in mappings if len(self._dataset[mapping.split_name]) == image_count]
        records = [self._dataset[mapping.split_name].records for mapping in mappings]
        if len({frozenset(record.digest or record.name for record in split_records) for split_records in records}) > 1:
            names = format_list([mapping.split_name for mapping in mappings])
            problem = f"The images named in {self._path} exist in several splits of {self._dataset.root} ({names})"
            message = f"{problem}, and the boxes match none significantly better. Select the split with --split."
            raise make_results_error(self._path, message)
        return mappings[0]

    def _check_assignment(self, mapping: ImageMapping, other_splits: list[str]) -> None:
        """Raise `DataError` if `mapping` assigns boxes to wrong images; warn if any of `other_splits` matches."""
        split = self._dataset[mapping.split_name]
        if pairs := evidence.find_misassigned_images(split, mapping.images, self._boxes, self._scores):
            assigned_name, matching_name = (split.records[index].name for index in pairs[0])
            problem = f"{self._path} numbers or names its images differently from {split.root}"
            example = f"the boxes listed for {assigned_name} match {matching_name}, and likewise for most images"
            remedy = "Pass the matching annotations, add each result's file_name, or pass --no-infer-ids"
            raise make_results_error(self._path, f"{problem}: {example}. {remedy} to score the ids as written.")
        for candidate in self._iterate_literal_mappings(other_splits):
            if candidate.agreement.is_better_than(mapping.agreement):
                log.warning(f"The results match the {candidate.split_name} split, but --split is {mapping.split_name}.")


def _make_lookup(split: Split, results_name: str) -> _Lookup:
    """Return a function that maps an `ImageKey` to its index in `split.records` followed by `split.unusable`."""
    records = [*split.records, *split.unusable]
    by_name, index_by_id = {record.name: index for index, record in enumerate(records)}, {}
    file_index = FileIndex(list(by_name))
    for index, record in enumerate(records):
        image_id = get_stem(record.name) if record.id is None else str(record.id)
        index_by_id[image_id] = index
        if record.id is None and image_id.isdecimal():
            index_by_id.setdefault(image_id.lstrip("0") or "0", index)

    def find_image(key: ImageKey) -> int | None:
        name, image_id = key
        if name is None and (image_id in index_by_id or image_id.isdecimal()):
            return index_by_id.get(image_id)
        name = image_id if name is None else name
        return by_name[name] if name in by_name else by_name.get(file_index.find_file(name, results_name) or "")

    return find_image


def _look_up_id(lookup: Callable[[int], int | None], key: ImageKey) -> int | None:
    return lookup(int(key[1]))


def _iterate_numberings(split: Split, lookup: _Lookup) -> Iterator[tuple[str, Callable[[int], int | None]]]:
    """Yield the description and the lookup of each numbering that other tools use for `image_id`."""
    yield "higher by one than the ground truth's", lambda image_id: lookup((None, str(image_id - 1)))
    yield "lower by one than the ground truth's", lambda image_id: lookup((None, str(image_id + 1)))
    names = [record.name for record in (*split.records, *split.unusable)]
    index_by_stem = {int(get_stem(name)): index for index, name in enumerate(names) if get_stem(name).isdecimal()}
    yield "the numbers in the file names", index_by_stem.get
    orders = {"the labels": list(range(len(names))), "the file names": sorted(range(len(names)), key=names.__getitem__)}
    for order_name, order in orders.items():
        for start in (0, 1):
            yield f"indices from {start} in the order of {order_name}", dict(enumerate(order, start)).get

"""The mapping of a results file's categories to ground-truth classes. Tools use different class numberings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tercel.data.annotations import NO_CLASS
from tercel.data.files.paths import casefold_name, normalize_class_name
from tercel.data.split import Split
from tercel.errors import format_list
from tercel.evaluation.evidence import MIN_GAIN_TO_OVERRIDE, Agreement, make_results_error
from tercel.evaluation.overlaps import Indices
from tercel.utils.console import log

CategoryKey = tuple[str | None, str]
"""A result's `category_name` and `category_id`."""

_COCO_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_MIN_PERMUTATION_AGREEMENT = 0.8
_NUMBERING_REMEDY = "Add each result's category_name, or pass --no-infer-ids to score the ids as written."


def map_categories(
    path: Path, ground_truth: Split, keys: Sequence[CategoryKey], gt_indices: Indices, infer_ids: bool
) -> Indices:
    """Return the class index of each detection, or -1. `gt_indices` has each detection's matched object, or -1."""
    key_positions: dict[CategoryKey, int] = {}
    key_indices = np.array([key_positions.setdefault(key, len(key_positions)) for key in keys], int)
    label_by_name = {name: label for label, name in enumerate(ground_truth.classes)}
    folded_counts = Counter(map(casefold_name, label_by_name))
    by_folded_name = {
        casefold_name(name): label for name, label in label_by_name.items() if folded_counts[casefold_name(name)] == 1
    }

    def get_labels(category_ids: Sequence[int]) -> Indices:
        label_by_id = {str(category_id): label for label, category_id in enumerate(category_ids)}
        key_labels = []
        for name, category_id in key_positions:
            name_label = label_by_name.get(text := category_id if name is None else name)
            if name_label is None:
                name_label = by_folded_name.get(casefold_name(normalize_class_name(text)), -1)
            is_id = name is None and (category_id in label_by_id or category_id.isdecimal())
            key_labels.append(label_by_id.get(category_id, -1) if is_id else name_label)
        return np.array(key_labels, int)[key_indices]

    labels = get_labels(ground_truth.category_ids)
    if infer_ids and any(name is None for name, _ in key_positions):
        gt_labels = np.append(ground_truth.annotations.labels, NO_CLASS)[gt_indices]
        candidates = {description: get_labels(ids) for description, ids in _iterate_numberings(ground_truth)}
        labels = _select_numbering(path, ground_truth, labels, candidates, gt_labels)
        _check_permutation(path, ground_truth, [key[1] for key in key_positions], key_indices, labels, gt_labels)
    if unknown_keys := sorted({keys[index][0] or keys[index][1] for index in np.flatnonzero(labels < 0).tolist()}):
        if (labels < 0).all():
            class_texts = [f"{id} ({name})" for id, name in zip(ground_truth.category_ids, label_by_name, strict=False)]
            problem = f"No category of {path} ({format_list(unknown_keys)}) is in {ground_truth.root}"
            remedy = "Pass the matching annotations, or add each result's category_name."
            raise make_results_error(path, f"{problem}, which has {format_list(class_texts)}. {remedy}")
        log.warning(f"Excluded the detections of categories absent from the ground truth: {format_list(unknown_keys)}")
    return labels


def _iterate_numberings(ground_truth: Split) -> Iterator[tuple[str, Sequence[int]]]:
    """Yield (description, category_id of each `ground_truth` class) for each numbering that other tools use."""
    ids = np.array(ground_truth.category_ids, int)
    yield "higher by one than the ground truth's", (ids + 1).tolist()
    yield "lower by one than the ground truth's", (ids - 1).tolist()
    if len(ids) == len(_COCO_IDS):
        yield "COCO's ids from 1 to 90", _COCO_IDS
    for sort_key_name, sort_keys in (("ids", ids), ("names", np.array(ground_truth.classes))):
        for start in (0, 1):
            indices = (sort_keys.argsort().argsort() + start).tolist()
            yield f"indices from {start} in the order of the class {sort_key_name}", indices


def _measure_agreement(labels: Indices, gt_labels: Indices) -> Agreement:
    return Agreement((labels == gt_labels) & (gt_labels != NO_CLASS), int((gt_labels != NO_CLASS).sum()))


def _select_numbering(
    path: Path, ground_truth: Split, labels: Indices, candidates: dict[str, Indices], gt_labels: Indices
) -> Indices:
    """Return the best of `candidates` if it matches `gt_labels` significantly better than `labels`, else `labels`."""
    agreements = {description: _measure_agreement(values, gt_labels) for description, values in candidates.items()}
    description = max(candidates, key=lambda key: (agreements[key].count, (candidates[key] >= 0).sum()))
    best_labels, agreement = candidates[description], agreements[description]
    # A numbering that resolves all unknown ids (label -1) requires a gain of only one detection.
    min_gain = 1 if (labels < 0).any() and (best_labels >= 0).all() else MIN_GAIN_TO_OVERRIDE
    if agreement.fraction < 0.5 or not agreement.is_better_than(_measure_agreement(labels, gt_labels), min_gain):
        return labels
    agreeing_labels = np.unique(labels[agreement.agrees])
    if len(agreeing_labels) == 1 and agreeing_labels[0] >= 0 and agreeing_labels[0] in ground_truth.annotations.labels:
        gt_names = format_list(sorted({f"'{ground_truth.classes[label]}'" for label in gt_labels[agreement.agrees]}))
        problem = f"Detections of '{ground_truth.classes[agreeing_labels[0]]}' in {path} match {gt_names} objects."
        causes = f"Either its category_id values are {description}, or the model confuses these classes."
        raise make_results_error(path, f"{problem} {causes} {_NUMBERING_REMEDY}")
    finding = f"The category_id values in {path} are {description}"
    evidence = f"the classes then agree for {agreement.count:,} of {agreement.tested_count:,} matched objects"
    log.warning(f"{finding}: {evidence}. Using that numbering; --no-infer-ids disables this.")
    return best_labels


def _check_permutation(
    path: Path, ground_truth: Split, ids: list[str], id_indices: Indices, labels: Indices, gt_labels: Indices
) -> None:
    """Raise `DataError` if a permutation of the classes of `ids` matches `gt_labels` better than `labels` does."""
    is_matched = gt_labels != NO_CLASS
    pair_counts = Counter(zip(id_indices[is_matched].tolist(), gt_labels[is_matched].tolist(), strict=True))
    permutation, used_labels = np.full(len(ids), -1), set()
    for (id_index, label), _ in pair_counts.most_common():
        if permutation[id_index] < 0 and label not in used_labels:
            permutation[id_index] = label
            used_labels.add(label)
    permuted_labels = permutation[id_indices]
    agreement = _measure_agreement(permuted_labels, gt_labels)
    changed_indices = np.unique(id_indices[agreement.agrees & (permuted_labels != labels)]).tolist()
    is_better = agreement.is_better_than(_measure_agreement(labels, gt_labels), MIN_GAIN_TO_OVERRIDE)
    if len(changed_indices) > 1 and is_better and agreement.fraction >= _MIN_PERMUTATION_AGREEMENT:
        examples = [f"{ids[index]} matches '{ground_truth.classes[permutation[index]]}'" for index in changed_indices]
        problem = f"{path} numbers its classes differently from {ground_truth.root}"
        raise make_results_error(path, f"{problem}: category_id {format_list(examples)}. {_NUMBERING_REMEDY}")

"""Findings about a detector's errors: the description of each error type, and the advice for it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tercel.errors import format_count
from tercel.evaluation.evaluator import EVALUATORS, Scores, format_score
from tercel.reports.blocks import Finding
from tercel.tasks import OutputType

MIN_OBJECT_COUNT = 10
"""A class or a size range with fewer objects gets no finding."""


class ErrorDescription(NamedTuple):
    definition: str
    plural_name: str
    advice: str


ERROR_DESCRIPTIONS = {
    "class": ErrorDescription(
        "correct location, wrong class",
        "Classification errors",
        "Find the confused pairs in the confusion matrix, and check that their labels are consistent.",
    ),
    "location": ErrorDescription(
        "correct class, low IoU",
        "Localisation errors",
        "Check that touching and occluded objects are labelled consistently, and add more of them.",
    ),
    "both": ErrorDescription(
        "wrong class, low IoU",
        "Combined classification and localisation errors",
        "The model is undertrained: train for more --epochs, or on more images.",
    ),
    "duplicate": ErrorDescription(
        "an object detected again, as any class",
        "Duplicate detections",
        "Check whether touching objects are sometimes labelled as one object, and sometimes separately.",
    ),
    "background": ErrorDescription(
        "overlaps no labelled object",
        "False positives on the background",
        "If they are real objects, label them; if not, add images of that background with no objects.",
    ),
    "missed": ErrorDescription(
        "no detection at IoU 0.5",
        "Missed objects",
        "Add images similar to the worst images, or try a larger --image-size or more --epochs.",
    ),
}


def report_largest_error(box_scores: dict[str, Any], ap_gains: dict[str, float]) -> Iterator[Finding]:
    """Yield a finding about the error type with the largest gain in `ap_gains`, if the gain is at least 0.01."""
    error_type, ap_gain = max(ap_gains.items(), key=lambda item: item[1])
    if ap_gain >= 0.01:
        description, ap50 = ERROR_DESCRIPTIONS[error_type], box_scores["AP50"]
        evidence = f"Without these errors, box AP50 would rise from {ap50:.3f} to {ap50 + ap_gain:.3f}."
        summary = f"{description.plural_name} cost the most."
        yield Finding(summary, evidence, description.advice, "errors", min(2 * ap_gain, 0.9))


def report_localization(scores: Scores, output_type: OutputType, shape_name: str) -> Iterator[Finding]:
    """Yield a finding if the AP75 of `output_type` is more than 0.15 below its AP50."""
    ap50, ap75 = scores[output_type]["AP50"] or 0, scores[output_type]["AP75"] or 0
    if ap50 - ap75 > 0.15:
        evidence = f"{EVALUATORS[output_type].title} is {ap50:.3f} at IoU 0.5, but {ap75:.3f} at IoU 0.75."
        advice = "Try a larger --image-size or more --epochs, and check that the labels are drawn tightly."
        yield Finding(f"The {shape_name} are imprecise.", evidence, advice, "errors", (ap50 - ap75) / 3)


def report_small_objects(box_scores: dict[str, Any], size_counts: list[int]) -> Iterator[Finding]:
    """Yield a finding if APs is more than 0.15 below APm or APl. `size_counts` is (small, medium, large) objects."""
    larger_ap, small_count = max(box_scores["APm"] or 0, box_scores["APl"] or 0), size_counts[0]
    if small_count >= MIN_OBJECT_COUNT and (ap_gap := larger_ap - (box_scores["APs"] or 0)) > 0.15:
        evidence = f"The {small_count:,} under 32×32 pixels have a box AP of {format_score(box_scores['APs'])}; "
        evidence += f"larger objects reach {larger_ap:.3f}."
        advice = "Try a larger --image-size."
        yield Finding("Small objects score lower.", evidence, advice, "errors", ap_gap * small_count / sum(size_counts))


def report_weakest_class(
    box_scores: dict[str, Any], gt_counts: dict[str, int], top_confusions: dict[str, str]
) -> Iterator[Finding]:
    """Yield a finding if the lowest per-class AP in `box_scores` is more than 0.1 below the mean."""
    class_aps = {name: ap for name, ap in box_scores["per_class"].items() if gt_counts[name] >= MIN_OBJECT_COUNT}
    name = min(class_aps, key=class_aps.__getitem__, default=None)
    if name is not None and (ap_gap := box_scores["AP"] - class_aps[name]) > 0.1:
        evidence = f"Its box AP is {class_aps[name]:.3f} on {format_count(gt_counts[name], 'object')}; "
        evidence += f"the mean is {box_scores['AP']:.3f}."
        evidence += f" It is most often confused with {top_confusions[name]}." if top_confusions[name] else ""
        advice = "Check its labels, and add images of it."
        yield Finding(f"The weakest class is “{name}”.", evidence, advice, "classes", ap_gap / len(class_aps) ** 0.5)

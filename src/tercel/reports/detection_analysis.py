"""The report analyses of boxes and instance masks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tercel.config import DEFAULT_THRESHOLD
from tercel.data.overview import count_by_size
from tercel.errors import format_count
from tercel.evaluation.breakdown import ERROR_TYPES, ErrorBreakdown
from tercel.evaluation.coco import IouType
from tercel.evaluation.curves import RECALL_THRESHOLDS
from tercel.evaluation.detection import concatenate_records
from tercel.evaluation.error_counts import ErrorCounts
from tercel.evaluation.evaluator import EVALUATORS, DatasetEvaluator, format_score
from tercel.evaluation.intervals import bootstrap_ap
from tercel.evaluation.label_errors import LabelCandidate, LabelIssue, find_object_label_issues
from tercel.evaluation.matching import Matches
from tercel.evaluation.threshold import CANDIDATE_THRESHOLDS, MIN_F1, MIN_GT_COUNT, MIN_TRUE_POSITIVES, ThresholdCurve
from tercel.reports import analysis, error_findings
from tercel.reports.analysis import Analysis, format_percentage, make_score_bar
from tercel.reports.blocks import Bar, Block, Finding, LineChart, NotedText, Section, Series, Sparkline, Table, Tile
from tercel.reports.thumbnails import MAX_OVERLAYS, MAX_WORST_IMAGES, Card, Gallery, Overlay, Panel, get_crop_window
from tercel.tasks import BOXES, MASKS

MAX_CURVES = 6
_SIZES = {"s": ("Small", "under 32×32 pixels"), "m": ("Medium", "up to 96×96"), "l": ("Large", "over 96×96")}
_LEGEND = ("correct", "correct"), ("missed", "missed"), ("confused", "wrong class"), ("false", "false positive")


class DetectionAnalysis(Analysis):
    """The report analysis of boxes. `model_threshold` defaults to the score threshold that training selects."""

    iou_types: tuple[IouType, ...] = (BOXES,)
    shape_name = "boxes"
    """The plural noun for the last of `iou_types`."""
    issue_legend = ("label", "suspected label"), ("prediction", "prediction"), ("neighbor", "other labels")
    uses_threshold = True

    def __init__(self, evaluator: DatasetEvaluator, model_threshold: float | None = None) -> None:
        super().__init__(evaluator)
        results = concatenate_records(evaluator.get_records(self.iou_types[-1]))
        matches = {iou_type: Matches(self.ground_truth, results, iou_type) for iou_type in self.iou_types}
        self.samples = {iou_type: bootstrap_ap(matches[iou_type], self.clusters) for iou_type in matches}
        breakdowns = {iou_type: ErrorBreakdown(matches[iou_type]) for iou_type in matches}
        self.ap_gains = {iou_type: breakdown.compute_ap_gains() for iou_type, breakdown in breakdowns.items()}
        self.matches, self.curve = matches[BOXES], ThresholdCurve(matches[BOXES])
        self.best_threshold = self.curve.select_threshold()
        self.label_issues = find_object_label_issues(self.matches, self.curve)
        self.threshold = (self.best_threshold or DEFAULT_THRESHOLD) if model_threshold is None else model_threshold
        self.errors = ErrorCounts(breakdowns[BOXES], self.threshold)
        self._confusion_counts = self.errors.compute_confusion_matrix()
        self._top_confusions = analysis.describe_top_confusions(self._confusion_counts, self.ground_truth.classes)
        self._size_counts = count_by_size(self.ground_truth.annotations.areas[self.matches.is_counted])
        self._class_curves = breakdowns[BOXES].get_curves_after_fix(None)[0]
        self._metric_titles = [EVALUATORS[iou_type].title for iou_type in self.iou_types]
        class_aps = list(self.scores[BOXES]["per_class"].values())
        self._labels_by_ap = sorted(np.flatnonzero(self.matches.gt_count_per_class).tolist(), key=class_aps.__getitem__)

    def build_tiles(self) -> list[Tile]:
        precision, recall, _ = self.curve.get_metrics(self.threshold)
        ap50_tile = Tile("Box AP50", format_score(self.scores[BOXES]["AP50"]), "at IoU 0.5")
        threshold_tile = Tile("Threshold", str(self.threshold), f"precision\xa0{precision:.0%}, recall\xa0{recall:.0%}")
        return [*super().build_tiles(), ap50_tile, threshold_tile]

    def build_sections(self, issues_file_name: str) -> list[Section]:
        return [
            Section("errors", "Errors", [self._build_error_table(), self._build_size_table()]),
            self._build_issue_section(issues_file_name),
            Section("threshold", "Threshold", self._build_threshold_blocks()),
            Section("classes", "Classes", [self._build_class_table(), self._build_pr_chart(), self._build_matrix()]),
            self._build_worst_images_section(),
        ]

    def iterate_findings(self) -> Iterator[Finding]:
        box_scores, gt_counts = self.scores[BOXES], self.matches.gt_count_per_class
        if not gt_counts.any():
            advice = "Select a split with labels, with --split."
            yield Finding("There is no ground truth.", "These images have no labelled objects.", advice, "data", 1)
            return
        if (ap50 := box_scores["AP50"] or 0) < 0.25:
            ratio = f"{self.matches.is_true_positive.sum():,} of {format_count(gt_counts.sum(), 'object')}"
            yield analysis.make_undertrained_finding(f"Box AP50 is {ap50:.3f}, and at threshold 0 it detects {ratio}.")
        yield from super().iterate_findings()
        yield from self._report_label_issues(gt_counts.sum())
        yield from error_findings.report_largest_error(box_scores, self.ap_gains[BOXES])
        yield from error_findings.report_localization(self.scores, self.iou_types[-1], self.shape_name)
        yield from error_findings.report_small_objects(box_scores, self._size_counts)
        gt_counts_by_name = dict(zip(self.ground_truth.classes, gt_counts, strict=True))
        yield from error_findings.report_weakest_class(box_scores, gt_counts_by_name, self._top_confusions)

    def _build_context_overlays(self, issue: LabelIssue, crop_box: Sequence[float]) -> list[Overlay]:
        """Return overlays for the neighboring labels in the crop around `crop_box`, then for `issue.label`."""
        x, y, width, height = get_crop_window(crop_box, self.ground_truth.records[issue.image].size or (1, 1))
        objects, names = self.ground_truth.get_annotations(issue.image), [*self.ground_truth.classes, "ignored"]
        is_visible = ((objects.boxes[:, :2] < (x + width, y + height)) & (objects.boxes[:, 2:] > (x, y))).all(1)
        objects = objects[is_visible][:MAX_OVERLAYS]
        neighbors = map(LabelCandidate.from_box, (names[label] for label in objects.labels), objects.boxes)
        overlays = [Overlay("neighbor", label.box, label.name) for label in neighbors if label != issue.label]
        return [*overlays, Overlay("label", issue.label.box, issue.label.name)] if issue.label else overlays

    def _build_error_table(self) -> Table:
        max_gain = max(gain for gains in self.ap_gains.values() for gain in gains.values()) or 1
        error_counts = self.errors.count_by_type()
        rows = []
        for error_type in ERROR_TYPES:
            type_cell = NotedText(error_type.capitalize(), error_findings.ERROR_DESCRIPTIONS[error_type].definition)
            bars = [Bar(gains[error_type] / max_gain, f"{gains[error_type]:.3f}") for gains in self.ap_gains.values()]
            rows.append([type_cell, error_counts[error_type], *bars])
        note = (
            f"Counts are of boxes at the threshold {self.threshold}, as in the confusion matrix. A cost is the AP50 "
            "gained by fixing one error type alone, as in TIDE: it covers every score, and the costs are not additive."
        )
        if recoverable_count := (self.errors.is_missed & ~self.errors.breakdown.is_missed).sum():
            note += (
                f" Of the {error_counts['missed']:,} missed, {recoverable_count:,} have a detection that is below the "
                "threshold, poorly localised or of another class; those add nothing to the cost of Missed."
            )
        titles = [f"{iou_type.title()} cost" for iou_type in self.iou_types] if len(self.iou_types) > 1 else ["Cost"]
        return Table("Errors by type", ["Type", "Count", *titles], rows, note=note)

    def _build_size_table(self) -> Table:
        bars = [[make_score_bar(self.scores[key][f"AP{size}"]) for key in self.iou_types] for size in _SIZES]
        row_values = zip(_SIZES.values(), self._size_counts, bars, strict=True)
        rows = [[NotedText(*texts), count, *size_bars] for texts, count, size_bars in row_values]
        return Table("Score by object size", ["Size", "Objects", *self._metric_titles], rows)

    def _build_threshold_blocks(self) -> list[Block]:
        if not self.curve.f1.any():
            return []
        thresholds = np.linspace(self.curve.scores[-1], self.curve.scores[0], 120)
        curves = np.transpose([self.curve.get_metrics(threshold) for threshold in thresholds])
        series = [Series(name, thresholds, curves[index]) for index, name in enumerate(("precision", "recall", "F1"))]
        criteria = {"Used by predict": self.threshold} | self._suggest_thresholds()
        metrics = {
            criterion: [f"{value:.0%}" for value in self.curve.get_metrics(criteria[criterion])]
            for criterion in criteria
        }
        rows = [[criterion, f"{threshold:0<4}", *metrics[criterion]] for criterion, threshold in criteria.items()]
        note = f"predict uses --threshold, else the one stored in the weights, else {DEFAULT_THRESHOLD}."
        if self.best_threshold is None:
            requirements = f"{MIN_GT_COUNT} objects, {MIN_TRUE_POSITIVES} true positives and an F1 of {MIN_F1:.0%}"
            note += f" No threshold can be selected on these images: that requires {requirements}."
        caption = "Precision is the fraction of predictions that are correct; recall, the fraction of objects detected."
        return [
            LineChart("By threshold", "score threshold", series, unit_range=True, marker=self.threshold, note=caption),
            Table("Suggested thresholds", ["Goal", "Threshold", "Precision", "Recall", "F1"], rows, note=note),
        ]

    def _suggest_thresholds(self) -> dict[str, float]:
        if self.best_threshold is None:
            return {}
        suggestions = {"Best F1 on these images": self.best_threshold}
        metrics = {threshold: self.curve.get_metrics(threshold) for threshold in CANDIDATE_THRESHOLDS}
        for index, (name, select_fn) in enumerate((("precision", min), ("recall", max))):
            for target in (0.9, 0.99):
                if thresholds := [key for key, row in metrics.items() if row[index] >= target and min(row) >= 0.05]:
                    suggestions[f"{target:.0%} {name}"] = select_fn(thresholds)
        return suggestions

    def _build_matrix(self) -> Block:
        counts, names = self.errors.count_by_type(), [*self.ground_truth.classes, "(background)"]
        false_positive_count = sum(counts.values()) - counts["class"] - counts["missed"]
        totals = f"{counts['missed']:,} missed (last column), {counts['class']:,} of the wrong class (off the diagonal)"
        totals += f", {false_positive_count:,} other false positives (last row)"
        note = f"Boxes at the threshold {self.threshold}. Totals over all classes: {totals}."
        return analysis.build_confusion_matrix(self._confusion_counts, names, note, as_percentages=False)

    def _build_class_table(self) -> Table:
        counts, classes, gt_counts = self._confusion_counts, self.ground_truth.classes, self.matches.gt_count_per_class
        rows = []
        for label in self._labels_by_ap:
            name, curve = classes[label], Sparkline(self._class_curves[label, ::4])
            bars = [make_score_bar(self.scores[iou_type]["per_class"][name]) for iou_type in self.iou_types]
            precision = format_percentage(counts[label, label], counts[:, label].sum())
            recall = format_percentage(counts[label, label], gt_counts[label])
            rows.append([name, int(gt_counts[label]), *bars, precision, recall, curve, self._top_confusions[name]])
        header = ["Class", "Objects", *self._metric_titles, "Precision", "Recall", "Curve", "Confused with"]
        note = f"Lowest AP first. Precision and recall are those of boxes at the threshold {self.threshold}."
        if absent_count := len(classes) - len(rows):
            note += f" Omitted: {format_count(absent_count, 'class', 'classes')} with no object in these images."
        return Table("Scores by class", header, rows, (0, len(header) - 1), note=note, wide=True)

    def _build_pr_chart(self) -> LineChart:
        labels, curves, note = self._labels_by_ap, self._class_curves, "Boxes, at IoU 0.5."
        series = [Series(self.ground_truth.classes[label], RECALL_THRESHOLDS, curves[label]) for label in labels]
        if len(labels) > MAX_CURVES:
            indices = np.argsort(-self.matches.gt_count_per_class[labels], kind="stable")[: MAX_CURVES - 1]
            mean_series = Series("mean of all classes", RECALL_THRESHOLDS, curves[labels].mean(0))
            series = [mean_series, *(series[index] for index in indices)]
            note += " The mean, and the most frequent classes."
        return LineChart("Precision vs. recall", "recall", series or [Series("", [], [])], unit_range=True, note=note)

    def _build_worst_images_section(self) -> Section:
        errors, detection_images = self.errors, self.matches.results.images
        missed = self.ground_truth.annotations.image_indices[errors.is_missed]
        misclassified = detection_images[errors.is_misclassified]
        error_images = missed, misclassified, detection_images[errors.is_false_positive & ~errors.is_misclassified]
        counts = np.stack([np.bincount(indices, minlength=len(self.ground_truth)) for indices in error_images], 1)
        template = "Missed: {:,}, wrong class: {:,}, false positive: {:,}"
        worst_indices = analysis.find_largest_nonzero(counts.sum(1), MAX_WORST_IMAGES)
        cards = [Card(index, template.format(*counts[index]), "", self._build_panels(index)) for index in worst_indices]
        summary = "The images with the most errors" if cards else "No image has an error"
        gallery = Gallery("", cards, _LEGEND if cards else (), wide=True)
        return Section("worst", "Worst images", [gallery], f"{summary}, at the threshold {self.threshold}.")

    def _build_panels(self, image_index: int) -> list[Panel]:
        matches, objects, results, errors = self.matches, self.matches.objects, self.matches.results, self.errors
        names, size = [*self.ground_truth.classes, "ignored"], self.ground_truth.records[image_index].size or (0, 0)

        def make_label_overlay(index: int) -> Overlay:
            style = "correct" if matches.is_counted[index] else "ignored"
            if errors.is_false_negative[index]:
                style = "missed" if errors.is_missed[index] else "confused"
            mask = None if results.rles is None else objects.get_rle(index, size)
            return Overlay(style, objects.boxes[index].tolist(), names[objects.labels[index]], mask)

        def make_prediction_overlay(index: int) -> Overlay:
            style = "correct" if matches.is_true_positive[index] else "ignored"
            if errors.is_false_positive[index]:
                style = "confused" if errors.is_misclassified[index] else "false"
            text = f"{names[results.labels[index]]} {results.scores[index]:.2f}"
            return Overlay(style, matches.boxes[index].tolist(), text, results.rles[index] if results.rles else None)

        is_predicted = errors.is_kept & (results.images == image_index)
        return [
            _make_panel("Labels", make_label_overlay, objects.image_indices == image_index, errors.is_false_negative),
            _make_panel("Predictions", make_prediction_overlay, is_predicted, errors.is_false_positive),
        ]


class MaskAnalysis(DetectionAnalysis):
    """The analysis of boxes, extended with mask AP and mask outlines."""

    iou_types, shape_name = (BOXES, MASKS), "masks"


def _make_panel(
    title: str, make_overlay: Callable[[int], Overlay], is_in_image: NDArray[np.bool_], is_error: NDArray[np.bool_]
) -> Panel:
    """Return a panel of up to `MAX_OVERLAYS` overlays. `is_error` overlays have priority and are labeled, on top."""
    indices = sorted(np.flatnonzero(is_in_image).tolist(), key=lambda index: not is_error[index])[:MAX_OVERLAYS]
    return Panel(title, [replace(make_overlay(index), shows_text=is_error[index]) for index in indices[::-1]])

"""The report analysis of semantic label maps."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tercel.drawing import VOID_COLOR
from tercel.errors import format_count, format_list
from tercel.evaluation.evaluator import DatasetEvaluator, format_score
from tercel.evaluation.intervals import bootstrap_miou
from tercel.evaluation.label_errors import find_region_label_issues
from tercel.evaluation.semantic import ConfusionMatrix, count_class_pixels
from tercel.reports import analysis
from tercel.reports.analysis import Analysis, format_percentage, make_score_bar
from tercel.reports.blocks import Bar, Finding, NotedText, Section, Table, Tile
from tercel.reports.thumbnails import MAX_WORST_IMAGES, Card, Gallery, Panel, encode_data_url
from tercel.tasks import SEMANTIC

MAX_CONFUSIONS, MAX_LEGEND_CLASSES = 6, 12
ERROR_COLOR = 255, 45, 111
_SIZES = {"Small": "under 1% of the image", "Medium": "up to 10%", "Large": "over 10%"}


class _ClassConfusion(NamedTuple):
    gt_name: str
    predicted_name: str
    percentage: str
    """Relative to the pixels of the ground-truth class."""
    miou_gain: float


class SemanticAnalysis(Analysis):
    def __init__(self, evaluator: DatasetEvaluator, model_threshold: float | None = None) -> None:
        super().__init__(evaluator)
        self._records, self._ious = evaluator.get_records(SEMANTIC), self.scores[SEMANTIC]["per_class"]
        self._pixel_counts = count_class_pixels(self.ground_truth, self._records)
        self.samples = {SEMANTIC: bootstrap_miou(self._pixel_counts, self.clusters)}
        self.label_issues = find_region_label_issues(self.ground_truth, self._records)
        self._confusion_counts = ConfusionMatrix.from_records(self.ground_truth.classes, self._records).counts
        self._confusions = self._rank_confusions()

    def _rank_confusions(self) -> list[_ClassConfusion]:
        """Return up to `MAX_CONFUSIONS` class confusions, by descending mIoU gain from fixing each separately."""
        intersections, gt_areas, predicted_areas = self._pixel_counts.sum(1)
        unions, names = (gt_areas + predicted_areas - intersections).clip(min=1), self.ground_truth.classes
        errors = analysis.get_off_diagonal(self._confusion_counts, len(names))
        gains = errors / unions[:, None] + intersections / (unions - errors).clip(min=1) - intersections / unions
        gains /= max((gt_areas > 0).sum(), 1)
        cells = (divmod(index, len(names)) for index in np.argsort(-gains, axis=None)[:MAX_CONFUSIONS].tolist())
        return [
            _ClassConfusion(names[row], names[column], format_percentage(count, gt_areas[row]), gains[row, column])
            for row, column in cells
            if (count := errors[row, column])
        ]

    def build_tiles(self) -> list[Tile]:
        accuracy = format_score(self.scores[SEMANTIC]["pixAcc"])
        return [*super().build_tiles(), Tile("Pixel accuracy", accuracy, "the fraction of correct pixels")]

    def build_sections(self, issues_file_name: str) -> list[Section]:
        names, note = [*self.ground_truth.classes, "(other)"], "Percentages of each label's pixels."
        matrix = analysis.build_confusion_matrix(self._confusion_counts, names, note, as_percentages=True)
        return [
            Section("errors", "Errors", [self._build_error_table(), self._build_size_table()]),
            self._build_issue_section(issues_file_name),
            Section("classes", "Classes", [self._build_class_table(), matrix]),
            self._build_worst_images_section(),
        ]

    def iterate_findings(self) -> Iterator[Finding]:
        miou, gt_areas = self.scores[SEMANTIC]["mIoU"] or 0, self._pixel_counts[1]
        yield from super().iterate_findings()
        yield from self._report_label_issues(int(np.count_nonzero(gt_areas)))
        if self._confusions and self._confusions[0].miou_gain >= 0.005:
            gt_name, predicted_name, percentage, gain = self._confusions[0]
            summary = f"Predicting “{gt_name}” as “{predicted_name}” costs the most."
            evidence = f"It affects {percentage} of its pixels, and lowers mIoU from {miou + gain:.3f} to {miou:.3f}."
            advice = "Check that the two classes are labelled consistently, and add images where they are adjacent."
            yield Finding(summary, evidence, advice, "errors", gain + 0.05)
        ious = {name: iou for name, iou in self._ious.items() if iou is not None}
        if 2 * (failed_count := sum(iou < 0.05 for iou in ious.values())) >= max(len(ious), 1):
            evidence = f"mIoU is {miou:.3f}, and IoU is under 0.05 for {failed_count:,} of {len(ious):,} classes."
            yield analysis.make_undertrained_finding(evidence)
        elif names := sorted((name for name in ious if ious[name] < miou / 2), key=ious.__getitem__):
            area = gt_areas[:, [self.ground_truth.classes.index(name) for name in names]].sum()
            evidence = f"IoU: {format_list([f'“{name}” {ious[name]:.3f}' for name in names], 4)}; the mean is "
            evidence += f"{miou:.3f}. That is {format_percentage(area, gt_areas.sum())} of the pixels."
            advice = "Rare and thin classes need more --epochs, or more images of them."
            summary = f"{format_count(len(names), 'class scores', 'classes score')} under half the mean."
            yield Finding(summary, evidence, advice, "classes", sum(miou - ious[name] for name in names) / len(ious))

    def _build_error_table(self) -> Table:
        rows = [[*texts, Bar(gain / self._confusions[0].miou_gain, f"{gain:.3f}")] for *texts, gain in self._confusions]
        note = "A cost is the mIoU gained by fixing one confusion alone. Percentages are of the label's pixels."
        return Table("Errors by class pair", ["Label", "Predicted as", "Pixels", "Cost"], rows, (0, 1), note=note)

    def _build_size_table(self) -> Table:
        intersections, gt_areas, predicted_areas = self._pixel_counts
        size_bins = np.digitize((gt_areas / gt_areas.sum(1, keepdims=True).clip(min=1))[gt_areas > 0], [0.01, 0.1])
        ious = (intersections / (gt_areas + predicted_areas - intersections).clip(min=1))[gt_areas > 0]
        bins = {NotedText(*texts): ious[size_bins == index] for index, texts in enumerate(_SIZES.items())}
        means = {key: values.mean() if values.size else None for key, values in bins.items()}
        rows = [[key, len(bins[key]), make_score_bar(mean)] for key, mean in means.items()]
        note = "Each class in each image is one case. Its size is the fraction of the image that it covers."
        return Table("Score by size", ["Size", "Cases", "Mean IoU"], rows, note=note)

    def _build_class_table(self) -> Table:
        (intersections, gt_areas, predicted_areas), classes = self._pixel_counts.sum(1), self.ground_truth.classes
        top_confusions = analysis.describe_top_confusions(self._confusion_counts, classes)
        rows = []
        for label in sorted(np.flatnonzero(gt_areas), key=lambda label: self._ious[classes[label]]):
            name, area_text = classes[label], format_percentage(gt_areas[label], gt_areas.sum())
            precision = format_percentage(intersections[label], predicted_areas[label])
            recall = format_percentage(intersections[label], gt_areas[label])
            rows.append([name, area_text, make_score_bar(self._ious[name]), precision, recall, top_confusions[name]])
        header = ["Class", "Pixels", "IoU", "Precision", "Recall", "Confused with"]
        return Table("Scores by class", header, rows, (0, 5), note="Lowest IoU first.", wide=True)

    def _build_worst_images_section(self) -> Section:
        intersections, gt_areas, predicted_areas = self._pixel_counts
        error_rates, cards = (gt_areas - intersections).sum(1) / gt_areas.sum(1).clip(min=1), []
        for index in analysis.find_largest_nonzero(error_rates, MAX_WORST_IMAGES):
            panels = self._build_panels(*self._records[index].decode_label_maps())
            labels = sorted(analysis.find_largest_nonzero(gt_areas[index] + predicted_areas[index], MAX_LEGEND_CLASSES))
            legend = [(self.ground_truth.classes[label], self.ground_truth.colors[label]) for label in labels]
            title = f"{format_percentage(error_rates[index], 1)} of pixels wrong"
            cards.append(Card(index, title, "", panels, legend=legend))
        note = "The images with the largest fraction of wrong pixels." if cards else "No image has an error."
        return Section("worst", "Worst images", [Gallery("", cards, wide=True)], note)

    def _build_panels(self, gt_map: NDArray[Any], predicted_map: NDArray[Any]) -> list[Panel]:
        colors = np.array([*self.ground_truth.colors, VOID_COLOR], np.uint8)
        errors = np.array([(0, 0, 0), ERROR_COLOR], np.uint8)[((gt_map != predicted_map) & (gt_map >= 0)).astype(int)]
        layers = {"Labels": colors[gt_map], "Prediction": colors[predicted_map], "Wrong pixels": errors}
        return [Panel(title, layer_url=encode_data_url(layer, "png")) for title, layer in layers.items()]

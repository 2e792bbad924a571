"""The base class of report analyses, and the blocks and formatting that they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel.errors import format_count
from tercel.evaluation.evaluator import EVALUATORS, WITHOUT_LEAKS, DatasetEvaluator, format_score, get_primary_score
from tercel.evaluation.intervals import BootstrapSamples, compute_interval, find_clusters
from tercel.evaluation.label_errors import LIKELY_ERROR_THRESHOLD, LabelCandidate, LabelIssue
from tercel.reports.blocks import Bar, Finding, Matrix, Section, Tile
from tercel.reports.thumbnails import Card, Gallery, Overlay, Panel
from tercel.tasks import OutputType

MAX_DISPLAYED_ISSUES, MAX_MATRIX_CLASSES = 12, 20
LEAK_ADVICE = "Keep each group of related images in one split."


class Analysis(ABC):
    """Builds the report content for one model on one split. `model_report.ANALYSES` lists the subclasses."""

    label_issues: list[LabelIssue]
    samples: dict[OutputType, BootstrapSamples]
    """The bootstrap samples of each primary metric."""
    issue_legend: Sequence[tuple[str, str]] = ()
    """The CSS class and the description of each overlay style on the label issue cards."""
    uses_threshold = False
    """Whether the analysis depends on `model_threshold`, the score threshold that `predict` uses."""

    def __init__(self, evaluator: DatasetEvaluator, model_threshold: float | None = None) -> None:
        self.ground_truth, self.scores = evaluator.prepared_ground_truth, evaluator.evaluate()
        self.clusters = find_clusters(self.ground_truth)
        self.best_threshold: float | None = None
        self.ap_gains: dict[OutputType, dict[str, float]] = {}

    @property
    def intervals(self) -> dict[OutputType, tuple[float, float] | None]:
        return {output_type: compute_interval(values, self.clusters) for output_type, values in self.samples.items()}

    def build_tiles(self) -> list[Tile]:
        tiles, leak_free = [], self.scores.get(WITHOUT_LEAKS, {})
        for output_type, interval in self.intervals.items():
            title, value = EVALUATORS[output_type].title, format_score(get_primary_score(self.scores, output_type))
            tiles.append(Tile(title, value, format_interval(interval)))
            if output_type in leak_free:
                value = format_score(get_primary_score(leak_free, output_type))
                tiles.append(Tile(f"{title} without leaks", value, f"on {format_count(leak_free['images'], 'image')}"))
        return tiles

    @abstractmethod
    def build_sections(self, issues_file_name: str) -> list[Section]:
        """Return the page sections. `issues_file_name` is the JSON file that lists all label issues."""

    def iterate_findings(self) -> Iterator[Finding]:
        output_type, bounds = next(iter(self.intervals.items()))
        if (width := bounds[1] - bounds[0] if bounds else 1) > 0.1:
            range_text = f"between {bounds[0]:.2f} and {bounds[1]:.2f}" if bounds else "very different"
            sample_text = format_count(len(self.ground_truth), "image")
            if (cluster_count := int(self.clusters.max()) + 1) < len(self.ground_truth):
                sample_text += f", in {format_count(cluster_count, 'group')} of near-duplicates or video frames"
            evidence = f"It is based on {sample_text}. On similar images, {EVALUATORS[output_type].title} could be "
            advice = "Four times as many independent images would halve that range."
            yield Finding("The score is uncertain.", f"{evidence}{range_text}.", advice, "data", min(width / 3, 0.1))

    def _report_label_issues(self, label_count: int) -> Iterator[Finding]:
        """Yield a `Finding` if any of the split's `label_count` labels is a likely annotation error."""
        if issue_types := [issue.kind for issue in self.label_issues if issue.suspicion >= LIKELY_ERROR_THRESHOLD]:
            details = ", ".join(f"{issue_types.count(name):,} {name}" for name in sorted(set(issue_types)))
            summary = f"{format_count(len(issue_types), 'label')} may be wrong."
            advice = "Review the first few: where the model is correct, the labels lower its score."
            weight = max(min(len(issue_types) / max(label_count, 1), 0.2), 0.03)
            yield Finding(summary, f"Confident predictions contradict the labels: {details}.", advice, "labels", weight)

    def _build_issue_section(self, issues_file_name: str) -> Section:
        cards = [self.build_issue_card(*pair) for pair in enumerate(self.label_issues[:MAX_DISPLAYED_ISSUES], 1)]
        note = "No confident prediction contradicts a label."
        if cards:
            note = "The labels that the most confident predictions contradict. Either may be correct."
            count_text = f"the first {len(cards)}; {issues_file_name} lists {len(self.label_issues):,}"
            note += f" These are {count_text}, including less likely ones."
        gallery = Gallery("", cards, self.issue_legend if cards else (), wide=True)
        return Section("labels", "Likely label errors", [gallery], note)

    def build_issue_card(self, rank: int, issue: LabelIssue) -> Card:
        label, prediction = issue.label, issue.predicted
        text = f"Label: {label.name if label else '(none)'}\nModel: {_format_candidate(prediction)}"
        points = np.reshape([prediction.box, (label or prediction).box], (-1, 2))
        crop_box = [*points.min(0), *points.max(0)]
        overlays = self._build_context_overlays(issue, crop_box)
        overlays.append(Overlay("prediction", prediction.box, _format_candidate(prediction)))
        title = f"{rank}. {'Likely' if issue.suspicion >= LIKELY_ERROR_THRESHOLD else 'Possibly'} {issue.kind}"
        return Card(issue.image, title, text, [Panel(overlays=overlays)], crop_box)

    def _build_context_overlays(self, issue: LabelIssue, crop_box: Sequence[float]) -> list[Overlay]:
        """Return the overlays to draw below the prediction of `issue`, in the crop around `crop_box`."""
        return []


def _format_candidate(candidate: LabelCandidate) -> str:
    return candidate.name if candidate.score is None else f"{candidate.name} ({candidate.score:.2f})"


def make_undertrained_finding(evidence: str) -> Finding:
    advice = "Train for more --epochs, and review the labels that tercel check draws."
    return Finding("The model is undertrained.", evidence, advice, "errors", 1)


def make_score_bar(score: float | None) -> Bar:
    return Bar(score, format_score(score))


def format_interval(interval: tuple[float, float] | None) -> str:
    return "95% interval {:.3f}\xa0to\xa0{:.3f}".format(*interval) if interval else "too few images for an interval"


def format_percentage(count: float, total: float) -> str:
    if not total:
        return "n/a"
    return "<1%" if 0 < count < 0.005 * total else f"{count / total:.0%}"


def get_off_diagonal(counts: NDArray[Any], class_count: int) -> NDArray[np.float64]:
    """Return the first `class_count` rows and columns of the confusion matrix `counts`, with a zero diagonal."""
    return counts[:class_count, :class_count] * (1 - np.eye(class_count))


def describe_top_confusions(counts: NDArray[Any], classes: Sequence[str]) -> dict[str, str]:
    """Return each class's most frequent misclassification in the confusion matrix `counts`; "" at 1% or less."""
    return {
        name: f"{classes[row.argmax()]} ({format_percentage(row.max(), total)})" if row.max() > 0.01 * total else ""
        for name, row, total in zip(classes, get_off_diagonal(counts, len(classes)), counts.sum(1), strict=False)
    }


def build_confusion_matrix(counts: NDArray[Any], names: Sequence[str], note: str, as_percentages: bool) -> Matrix:
    """Return a `Matrix` of `counts`. The last of `names` is not a class; its row and column are omitted if empty."""
    class_count = len(names) - 1
    errors = get_off_diagonal(counts, class_count)
    present_labels = np.flatnonzero(counts.sum(1)[:class_count] + counts.sum(0)[:class_count])
    order = np.argsort(-(errors.sum(0) + errors.sum(1))[present_labels], kind="stable")
    labels = np.sort(present_labels[order[:MAX_MATRIX_CLASSES]]).tolist()
    if len(labels) < len(present_labels):
        note += f" These are the {len(labels)} most confused of {len(present_labels):,} classes."
    rows, columns = (labels + [class_count] * bool(matrix[class_count:].any()) for matrix in (counts, counts.T))
    cells = counts[np.ix_(rows, columns)]
    fractions = cells / counts.sum(1)[rows, None].clip(min=1)
    values = np.rint(100 * fractions if as_percentages else cells).astype(int).tolist()
    texts = [[f"{value:,}" if value else "" for value in row] for row in values]
    axis_names = [names[label] for label in rows], [names[label] for label in columns]
    return Matrix("Confusion matrix", *axis_names, fractions.round(2).tolist(), texts, note=note, wide=len(columns) > 6)


def find_largest_nonzero(values: NDArray[Any], limit: int) -> list[int]:
    """Return the indices of up to `limit` nonzero `values`, in descending order of value."""
    return np.argsort(-values, kind="stable")[: min(limit, np.count_nonzero(values))].tolist()

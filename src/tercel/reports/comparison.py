"""The comparison of several runs on the same images, with a paired bootstrap interval for each difference."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from tercel.errors import DataError, format_count
from tercel.evaluation.evaluator import (
    EVALUATORS,
    WITHOUT_LEAKS,
    DatasetEvaluator,
    Scores,
    describe_leaks,
    format_score,
    get_primary_score,
)
from tercel.evaluation.intervals import BootstrapSamples, Clusters, compute_interval, find_clusters
from tercel.reports.analysis import LEAK_ADVICE, format_interval, make_score_bar
from tercel.reports.blocks import ErrorBar, Finding, LineChart, Section, Table, Tile
from tercel.reports.history import RunHistory
from tercel.reports.page import Page
from tercel.tasks import OutputType

COMPARISON_FILE = "comparison.html"


@dataclass(frozen=True)
class Difference:
    """The primary metric of `run` minus that of `baseline`."""

    run: str
    baseline: str
    kind: str
    """The output type: "box", "mask" or "semantic"."""
    value: float
    interval: tuple[float, float] | None
    verdict: str
    """One of "better", "worse" and, if `interval` contains zero, "no clear difference"."""

    @property
    def score(self) -> str:
        """The display name of the metric."""
        return EVALUATORS[self.kind].title

    @property
    def range(self) -> str:
        """`interval` formatted as a string."""
        return "{:+.3f} to {:+.3f}".format(*self.interval) if self.interval else "n/a"


@dataclass
class Comparison:
    """The result of comparing runs. `path` is the HTML page, and `images` is the number of compared images."""

    path: Path
    images: int
    scores: dict[str, Scores]
    """The metrics on the compared images, by run name."""
    intervals: dict[str, dict[str, tuple[float, float] | None]]
    differences: list[Difference]

    def __fspath__(self) -> str:
        return str(self.path)


def compare_runs(histories: dict[str, RunHistory], evaluators: Sequence[DatasetEvaluator], path: Path) -> Comparison:
    """Write the comparison page to `path`. `histories` is keyed by run name, and `evaluators` has the same order."""
    evaluators_by_run = dict(zip(histories, _select_common_images(evaluators), strict=True))
    clusters = find_clusters(next(iter(evaluators_by_run.values())).ground_truth)
    samples = {run: evaluator.bootstrap(clusters) for run, evaluator in evaluators_by_run.items()}
    differences = [
        _make_difference(run, baseline, key, samples[run][key] - samples[baseline][key], clusters)
        for baseline, run in combinations(samples, 2)
        for key in samples[run]
        if key in samples[baseline]
    ]
    intervals = {run: {key: compute_interval(samples[run][key], clusters) for key in samples[run]} for run in samples}
    scores = {run: evaluator.evaluate() for run, evaluator in evaluators_by_run.items()}
    comparison = Comparison(path, len(clusters), scores, intervals, differences)
    _build_page(comparison, histories).write(path)
    return comparison


def _select_common_images(evaluators: Sequence[DatasetEvaluator]) -> list[DatasetEvaluator]:
    """Restrict `evaluators` to the intersection of their images, since runs may have held out different images."""
    splits = [evaluator.ground_truth for evaluator in evaluators]
    index_maps = [{record.name: index for index, record in enumerate(split.records)} for split in splits]
    names = [name for name in index_maps[0] if all(name in indices for indices in index_maps)]
    pairs = zip(evaluators, index_maps, strict=True)
    subsets = [evaluator.select_images([indices[name] for name in names]) for evaluator, indices in pairs]
    if not names or not subsets[0].has_targets():
        message = "The runs have no labelled validation image in common. Pass --data with images held out of every run."
        raise DataError(message, parameter="data", value=splits[0].root)
    return subsets


def _make_difference(
    run: str, baseline: str, output_type: OutputType, samples: BootstrapSamples, clusters: Clusters
) -> Difference:
    bounds = compute_interval(samples, clusters, -1)
    verdict = "better" if bounds and bounds[0] > 0 else "worse" if bounds and bounds[1] < 0 else "no clear difference"
    return Difference(run, baseline, output_type, float(samples[0]), bounds, verdict)


def _build_page(comparison: Comparison, histories: dict[str, RunHistory]) -> Page:
    scores, baseline = comparison.scores, next(iter(histories))
    output_type = next(iter(comparison.intervals[baseline]))
    metric_title, tiles, score_series, loss_series = EVALUATORS[output_type].title, [], [], []
    for run, history in histories.items():
        note = f"{metric_title}, {format_interval(comparison.intervals[run][output_type])}"
        tiles.append(Tile(run, format_score(get_primary_score(scores[run], output_type)), note))
        score_series += history.get_score_series(run, output_type)
        loss_series += history.get_series(run, "loss")
    charts = {f"Validation {metric_title}": score_series, "Training loss": loss_series}
    sections = [
        Section("differences", "Differences", [_build_difference_table(comparison.differences)]),
        Section("classes", "Classes", [_build_class_table(scores, output_type)]),
        Section("training", "Training", [LineChart(key, "epoch", series) for key, series in charts.items() if series]),
        Section("settings", "Settings", [_build_settings_table(histories)]),
    ]
    findings = [_make_finding(difference) for difference in comparison.differences if difference.baseline == baseline]
    subtitle = f"On the same {format_count(comparison.images, 'image')}, with the same labels"
    for run, run_scores in scores.items():
        if WITHOUT_LEAKS in run_scores:
            summary = f"The score of {run} is inflated."
            findings.append(Finding(summary, describe_leaks(run_scores), LEAK_ADVICE, "differences", 0))
    return Page(f"{len(histories)} runs compared", subtitle, tiles, findings, sections)


def _make_finding(difference: Difference) -> Finding:
    summary = f"{difference.run} is {difference.verdict} than {difference.baseline}"
    advice = "The interval does not cover the variation between training seeds."
    if difference.verdict not in ("better", "worse"):
        summary = f"{difference.run} and {difference.baseline} do not differ significantly"
        advice = "More validation images would narrow the interval."
    evidence = f"The difference is {difference.value:+.3f} (95% interval {difference.range})."
    return Finding(f"{summary} in {difference.score}.", evidence, advice, "differences", 0)


def _build_difference_table(differences: list[Difference]) -> Table:
    scale, rows = max(abs(bound) for item in differences for bound in item.interval or [item.value]) or 1, []
    for item in differences:
        low, high = item.interval or (item.value, item.value)
        error_bar = ErrorBar(low / scale, item.value / scale, high / scale)
        rows.append([item.run, item.baseline, item.score, f"{item.value:+.3f}", error_bar, item.range, item.verdict])
    header = ["Run", "Baseline", "Metric", "Difference", "", "95% interval", "Verdict"]
    note = "Both runs are scored on the same resampled images, so the variation between images cancels out."
    return Table("", header, rows, (0, 1, 2, 6), note=note, wide=True)


def _build_class_table(scores: dict[str, Scores], output_type: OutputType) -> Table:
    per_class_scores = [run_scores[output_type]["per_class"] for run_scores in scores.values()]
    class_scores = {name: [per_class.get(name) for per_class in per_class_scores] for name in per_class_scores[0]}
    names = [name for name in class_scores if None not in class_scores[name]]
    names.sort(key=lambda name: min(class_scores[name]) - max(class_scores[name]))
    rows = [[name, *map(make_score_bar, class_scores[name])] for name in names]
    title = f"Per-class {EVALUATORS[output_type].class_metric_title}"
    return Table(title, ["Class", *scores], rows, note="Largest difference first.", wide=True)


def _build_settings_table(histories: dict[str, RunHistory]) -> Table:
    configs = [history.config for history in histories.values()]
    keys = dict.fromkeys(key for config in configs for key in config)
    rows = [[key, *(str(config.get(key)) for config in configs)] for key in keys]
    rows = [row for row in rows if len(set(row[1:])) > 1]
    note = "" if rows else "None: the runs have the same settings."
    return Table("Settings that differ", ["Setting", *histories], rows, range(len(configs) + 1), note=note, wide=True)

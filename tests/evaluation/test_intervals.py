import numpy as np
import pytest
from support.simulated import make_evaluator, make_fingerprint, simulate_label_maps, simulate_objects

from tercel.evaluation.evaluator import get_primary_metric
from tercel.evaluation.intervals import compute_interval, find_clusters, get_image_weights


@pytest.mark.parametrize("task", ["instance", "semantic"])
def test_each_bootstrap_sample_is_the_score_of_its_resample(task):
    rng = np.random.default_rng(0)
    evaluator = (
        simulate_label_maps(rng, 12)
        if task == "semantic"
        else simulate_objects(rng, 12, task=task, crowd_probability=0.1)
    )
    clusters = np.array([0, 0, 1, 2, 3, 3, 3, 4, 5, 6, 7, 0])
    samples = evaluator.bootstrap(clusters)
    for index in range(4):
        scores = evaluator.select_images(np.arange(12).repeat(get_image_weights(clusters)[index]).tolist()).evaluate()
        for output_type, values in samples.items():
            assert values[index] == pytest.approx(
                get_primary_metric({output_type: scores[output_type]}), abs=2e-3 if index else 1e-9
            )


def test_bootstrap_applies_the_detection_limit():
    boxes = np.array([[index % 20 * 15, index // 20 * 15] * 2 for index in range(150)]) + np.array([0, 0, 12, 12])
    prediction = boxes[::-1], np.zeros(150), np.linspace(0.9, 0.1, 150)
    evaluator = make_evaluator(["a"], [(boxes[:90], np.zeros(90))], [prediction])
    assert evaluator.bootstrap(np.arange(1))["box"][0] == pytest.approx(evaluator.evaluate()["box"]["AP"])


def test_interval_is_omitted_below_the_minimum_image_count():
    samples = simulate_objects(np.random.default_rng(0), 3).bootstrap(np.arange(3))["box"]
    assert compute_interval(samples, np.arange(3)) is None


def test_repeating_images_does_not_narrow_the_interval():
    evaluator, clusters = simulate_label_maps(np.random.default_rng(0), 8), np.arange(8)
    repeated_clusters = clusters.repeat(10)
    repeated_samples = evaluator.select_images(repeated_clusters.tolist()).bootstrap(repeated_clusters)["semantic"]
    expected = compute_interval(evaluator.bootstrap(clusters)["semantic"], clusters)
    assert compute_interval(repeated_samples, repeated_clusters) == pytest.approx(expected)


@pytest.mark.parametrize(("scenes", "expected"), [([0, 0, 1, 2, 1], [0, 0, 1, 2, 1]), ([7] * 10, np.arange(10) // 2)])
def test_clusters_are_scenes_or_blocks_of_the_only_scene(scenes, expected):
    split = simulate_label_maps(np.random.default_rng(0), len(scenes)).ground_truth
    for record, scene in zip(split.records, scenes, strict=True):
        record.fingerprint = make_fingerprint(scene)
    assert find_clusters(split).tolist() == list(expected)


@pytest.mark.slow
@pytest.mark.parametrize("image_count", [10, 30, 100])
@pytest.mark.parametrize("statistic", ["AP", "mIoU", "difference"])
def test_the_interval_covers_the_true_score(statistic, image_count):
    """The true score is estimated on 20,000 images. "difference" compares two models with correlated errors."""
    rng, trial_count = np.random.default_rng(image_count), 400

    def simulate_models(sample_count):
        if statistic == "mIoU":
            return [simulate_label_maps(rng, sample_count, size=(6, 6))]
        seed = rng.integers(1 << 62)
        noise_levels = (1.0, 1.3) if statistic == "difference" else (1.0,)
        return [simulate_objects(np.random.default_rng(seed), sample_count, noise=noise) for noise in noise_levels]

    true_score = np.subtract.reduce([get_primary_metric(evaluator.evaluate()) for evaluator in simulate_models(20_000)])
    covered_count, clusters = 0, np.arange(image_count)
    for _ in range(trial_count):
        samples = np.subtract.reduce(
            [next(iter(evaluator.bootstrap(clusters).values())) for evaluator in simulate_models(image_count)]
        )
        lower_bound, upper_bound = compute_interval(samples, clusters, -1)
        covered_count += lower_bound <= true_score <= upper_bound
    print(f"{statistic}, {image_count} images: {covered_count / trial_count:.1%}")
    assert 0.9 <= covered_count / trial_count <= 0.99

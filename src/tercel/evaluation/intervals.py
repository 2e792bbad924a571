"""Confidence intervals of metrics, from a cluster bootstrap over groups of related images.

The resamples depend only on the clusters, so the bootstrap samples of two models on one split are paired.
"""

from functools import lru_cache
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel.data.deduplication.grouping import group_images, sort_by_name
from tercel.data.split import Split
from tercel.evaluation.coco import IOU_THRESHOLDS
from tercel.evaluation.curves import compute_precision_curves, group_by_class
from tercel.evaluation.matching import Matches

RESAMPLE_COUNT = 200
MIN_IMAGE_COUNT = 5
"""A split with fewer images has no interval."""
_MAX_CHUNK_ELEMENTS = 1 << 20
_BLOCK_COUNT = 5
_T_QUANTILES = {1: 12.706, 2: 4.303, 3: 3.182}
"""Student's 97.5% quantile by degrees of freedom, where the Cornish-Fisher expansion is inaccurate."""

BootstrapSamples = NDArray[np.float64]
"""(1 + RESAMPLE_COUNT,) the metric on the split, then on each resample. NaN for a resample without ground truth."""


Clusters = NDArray[np.int64]
"""(images,) 0-based cluster indices. The images of a cluster are resampled together."""


def find_clusters(split: Split) -> Clusters:
    """Cluster the near-duplicates and video frames of `split`. A single cluster is divided into contiguous blocks."""
    clusters = np.unique(group_images(split.records), return_inverse=True)[1]
    if not clusters.any():
        clusters[sort_by_name(split.records)] = np.arange(len(split)) * min(_BLOCK_COUNT, len(split)) // len(split)
    return clusters


@lru_cache(1)
def _sample_cluster_counts(cluster_count: int) -> NDArray[np.int32]:
    rng = np.random.default_rng(0)
    samples = (rng.integers(cluster_count, size=cluster_count) for _ in range(RESAMPLE_COUNT))
    counts = (np.bincount(sample, minlength=cluster_count) for sample in samples)
    return np.array([np.ones(cluster_count), *counts], np.int32)


def get_image_weights(clusters: Clusters) -> NDArray[np.int32]:
    """Return (1 + RESAMPLE_COUNT, images): the multiplicity of each image in the split and in each resample."""
    return _sample_cluster_counts(int(clusters.max()) + 1).take(clusters, 1)


def _compute_masked_mean(values: NDArray[np.float64], is_defined: NDArray[np.bool_]) -> BootstrapSamples:
    with np.errstate(invalid="ignore"):
        return (values * is_defined).sum(1) / is_defined.sum(1)


def bootstrap_ap(matches: Matches, clusters: Clusters) -> BootstrapSamples:
    """Bootstrap the COCO AP of `matches`. A resample of `clusters` changes only the weight of each detection."""
    weights, objects, class_count = get_image_weights(clusters), matches.objects, len(matches.gt_count_per_class)
    outcomes = [matches.classify_detections(matches.match_pairs(matches.is_same_class, iou)) for iou in IOU_THRESHOLDS]
    detection_indices = group_by_class(matches.score_order, matches.results.labels, class_count)
    gt_indices = group_by_class(np.flatnonzero(matches.is_counted), objects.labels, class_count)
    class_aps, gt_counts = np.zeros((len(weights), class_count)), np.zeros((len(weights), class_count), int)
    for label in np.flatnonzero(matches.gt_count_per_class):
        order = detection_indices[label]
        positions = [[np.flatnonzero(mask[order]) for mask in masks] for masks in outcomes]
        chunk_size = max(_MAX_CHUNK_ELEMENTS // max(len(order), len(gt_indices[label])), 1)
        for rows in (slice(start, start + chunk_size) for start in range(0, len(weights), chunk_size)):
            gt_counts[rows, label] = weights[rows].take(objects.image_indices[gt_indices[label]], 1).sum(1)
            counts = weights[rows].take(matches.results.images[order], 1)
            class_aps[rows, label] = _compute_class_ap(counts, positions, gt_counts[rows, label])
    return _compute_masked_mean(class_aps, gt_counts > 0)


def _compute_class_ap(counts: NDArray[np.int32], positions: list[Any], gt_counts: NDArray[Any]) -> BootstrapSamples:
    """Return one class's AP on each resample.

    `counts` is (resamples, detections), by descending score. For each IoU threshold, `positions` has the indices of the
    true positives and of the ignored detections.
    """
    cumulative_counts, ap_sum = counts.cumsum(1, np.int32), np.zeros(len(counts))
    for true_positive_positions, ignored_positions in positions:
        scored_counts = cumulative_counts.take(true_positive_positions, 1)
        if len(ignored_positions):
            ignored_counts = np.pad(counts.take(ignored_positions, 1).cumsum(1), ((0, 0), (1, 0)))
            scored_counts -= ignored_counts.take(ignored_positions.searchsorted(true_positive_positions), 1)
        true_positive_counts = counts.take(true_positive_positions, 1).cumsum(1, np.int32)
        ap_sum += compute_precision_curves(true_positive_counts, scored_counts, gt_counts).mean(1)
    return ap_sum / len(positions)


def bootstrap_miou(pixel_counts: NDArray[np.float64], clusters: Clusters) -> BootstrapSamples:
    """Bootstrap mIoU over `clusters`. `pixel_counts` is the result of `count_class_pixels`."""
    intersections, gt_areas, predicted_areas = get_image_weights(clusters).astype(float) @ pixel_counts
    return _compute_masked_mean(intersections / np.maximum(gt_areas + predicted_areas - intersections, 1), gt_areas > 0)


def compute_interval(
    samples: BootstrapSamples, clusters: Clusters, lower_bound: float = 0
) -> tuple[float, float] | None:
    """Return the 95% interval: the metric plus or minus Student's t times the standard deviation of `samples`.

    With few objects, precision interpolation biases AP upwards. In simulation the bootstrap estimates 40% of that bias,
    so the interval is extended by 2.5 times the estimate. A percentile interval would increase the bias.
    """
    bootstrap_values = samples[1:][~np.isnan(samples[1:])]
    if len(clusters) < MIN_IMAGE_COUNT or len(bootstrap_values) < 2:
        return None
    z, dof = NormalDist().inv_cdf(0.975), int(clusters.max())
    t_quantile = _T_QUANTILES.get(dof) or z + (z**3 + z) / (4 * dof) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * dof**2)
    margin = t_quantile * bootstrap_values.std(ddof=1) * ((dof + 1) / dof) ** 0.5
    bias = 2.5 * (bootstrap_values.mean() - samples[0])
    low, high = samples[0] - margin - max(bias, 0), samples[0] + margin - min(bias, 0)
    return float(max(low, lower_bound)), float(min(high, 1))

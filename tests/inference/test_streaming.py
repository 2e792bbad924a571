import numpy as np
import pytest
from support.blobs import create_blob_model, get_expected_rows, make_scene, to_sorted_rows

from tercel.inference.streaming import MAX_PENDING_ITEMS, map_in_batches
from tercel.utils.concurrency import MAX_BUFFERED_BYTES, MAX_PREFETCHED_ITEMS, prefetch_map


@pytest.mark.parametrize("nbytes", [1, MAX_BUFFERED_BYTES // 3])
@pytest.mark.parametrize("key_count", [1, 5, 400])
def test_results_are_ordered_and_buffering_is_bounded(key_count, nbytes):
    keys, consumed_items = np.random.default_rng(key_count).integers(key_count, size=1000).tolist(), []

    def check_batch(batch):
        assert len(batch) <= 8 and len({keys[index] for index in batch}) == 1
        return batch

    items = prefetch_map(int, (consumed_items.append(index) or index for index in range(1000)), lambda _: nbytes)
    results = map_in_batches(check_batch, items, keys.__getitem__, lambda _: 8, lambda _: nbytes)
    max_buffered = MAX_PREFETCHED_ITEMS + MAX_PENDING_ITEMS + 2 if nbytes == 1 else 8
    for index, result in zip(range(1000), results, strict=True):
        assert result == index and len(consumed_items) - index <= max_buffered


def test_images_of_mixed_shapes_fill_batches():
    model, images = create_blob_model("detection"), [make_scene(seed, (64, 64 + seed % 2 * 64)) for seed in range(32)]
    rows = [to_sorted_rows(prediction.labels, prediction.boxes) for prediction in model.stream(iter(images))]
    assert rows == [*map(get_expected_rows, images)]
    assert model.predictor.batch_sizes == [16, 16]

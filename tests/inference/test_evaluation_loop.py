import numpy as np
import pytest
from support.blobs import create_blob_model, get_expected_rows, make_scene

import tercel
from tercel.inference.evaluation import EvaluationLoop


@pytest.mark.parametrize(("cache_gb", "expected_load_count"), [(0, 2), (1, 1)])
def test_large_images_are_cached_between_runs(monkeypatch, cache_gb, expected_load_count):
    image = make_scene(0, (1024, 1024), 256)
    gt_rows, model = np.array(get_expected_rows(image)), create_blob_model("detection")
    split = tercel.Dataset.open([(image, gt_rows[:, 1:], gt_rows[:, 0])], classes=model.classes)["train"]
    loop, load_image, loaded_indices = EvaluationLoop(split, cache_gb), split.load_image, []
    monkeypatch.setattr(type(split), "load_image", lambda _, index: loaded_indices.append(index) or load_image(index))
    assert [loop.run(model.predictor).evaluate()["box"]["AP"] for _ in range(2)] == pytest.approx([1, 1])
    assert len(loaded_indices) == expected_load_count

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pycocotools import mask as reference

from tercel import masks


@pytest.mark.parametrize("seed", range(30))
def test_rle_encoding_matches_pycocotools(seed):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(1, 9, 2).tolist())
    id_map = rng.choice(3, size, p=rng.dirichlet([0.5] * 3))
    rles = masks.encode_id_map(id_map)
    assert rles.keys() == set(id_map.ravel()) - {0}
    for value, rle in rles.items():
        assert rle["counts"] == reference.encode(np.asfortranarray(id_map == value, np.uint8))["counts"].decode()
    top, left = rng.integers(0, size).tolist()
    full_mask = np.zeros(size, np.uint8, order="F")
    full_mask[top:, left:] = id_map[top:, left:] > 0
    assert (
        masks.encode_patch((id_map[top:, left:] > 0, left, top), size)["counts"]
        == reference.encode(full_mask)["counts"].decode()
    )


@pytest.mark.parametrize("seed", range(5))
def test_paste_crop_matches_grid_sample(seed):
    rng = np.random.default_rng(seed)
    crop, box = rng.random((28, 28), np.float32), np.concatenate([rng.uniform(0, 20, 2), rng.uniform(30, 60, 2)])
    x, y = ((torch.arange(60) + 0.5 - box[axis]) / (box[axis + 2] - box[axis]) * 2 - 1 for axis in (0, 1))
    grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), 2)[None].float()
    expected = F.grid_sample(torch.from_numpy(crop)[None, None], grid, align_corners=False)[0, 0].numpy()
    actual = masks.decode_rle(masks.encode_patch(masks.paste_crop(crop, box, (60, 60)), (60, 60)))
    assert (actual == (expected >= 0.5))[abs(expected - 0.5) > 0.03].all()


@pytest.mark.parametrize(
    ("polygons", "expected_area"),
    [
        ([[10, 10, 20, 10, 20, 20, 10, 20]], 100),
        ([[0, 0, 10, 0, 0, 10]], 45),
        ([[0, 0, 20, 0, 20, 20, 0, 20], [5, 5, 15, 5, 15, 15, 5, 15]], 400),
    ],
)
def test_polygon_areas_match_pycocotools(polygons, expected_area):
    assert masks.measure_rle(masks.to_rle(polygons, (30, 30)))[1] == expected_area


def test_polygon_and_rle_rasterize_to_the_same_crop():
    polygon, box = [[20.0, 10, 220, 10, 20, 110]], np.array([20.0, 10, 220, 110])
    crops = [masks.rasterize_crop(shape, box) for shape in (polygon, masks.to_rle(polygon, (150, 300)))]
    assert (crops[0] != crops[1]).mean() < 0.01
    assert crops[0][5, 100] == crops[0][100, 5] == 1 and crops[0][100, 100] == 0

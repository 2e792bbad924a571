"""Thermal, signed and floating-point images preserve their contrast, from files and from arrays."""

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import tercel
from tercel import Dataset, TercelError
from tercel.data.imaging.image_io import load_rgb_image
from tercel.data.imaging.intensity import map_from_uint8, map_to_uint8
from tercel.data.imaging.pixel_checks import inherit_intensity_range
from tercel.data.imaging.pixel_mapping import PixelMapping
from tercel.models.checkpoint import load_weights, save_weights

RAMP = np.linspace(0, 1, 48 * 64).reshape(48, 64)
EXPECTED_LEVELS = RAMP * 255
BOXES, LABELS = [[8, 8, 40, 40]], [0]


def make_ramp(min_value, max_value, dtype):
    values = min_value + RAMP * (max_value - min_value)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def write_dataset(directory, images, **tiff_options):
    directory.mkdir(exist_ok=True)
    for index, pixels in enumerate(images):
        tifffile.imwrite(directory / f"{index}.tif", pixels, **tiff_options)
        (directory / f"{index}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    return directory


def read_levels(data, index=0, **settings):
    return Dataset.open(data, **settings)["train"][index].image[..., 0].astype(int)


@pytest.mark.parametrize(
    ("min_value", "max_value", "dtype"),
    [(29300, 29700, "u2"), (-1000, -200, "i2"), (-3e5, 1e5, "i4"), (291.5, 310.25, "f4"), (-2e-5, 3e-5, "f8")],
)
def test_files_and_arrays_map_the_dataset_range_linearly(tmp_path, min_value, max_value, dtype):
    images = [make_ramp(min_value, max_value, dtype), make_ramp(min_value, (min_value + max_value) / 2, dtype)]
    for data in (write_dataset(tmp_path, images), [(image, BOXES, LABELS) for image in images]):
        assert abs(read_levels(data, 0) - EXPECTED_LEVELS).max() < 1
        assert abs(read_levels(data, 1) - EXPECTED_LEVELS / 2).max() < 1
        assert np.array_equal(Dataset.open(data)["train"].load_image(1).image[..., 0], read_levels(data, 1))


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("u2", 0), ("u2", 65535), ("i2", -32768), ("f4", -9999), ("f4", -3.4e38), ("f4", np.nan), ("f4", np.inf)],
)
def test_hot_pixels_and_nodata_regions_do_not_affect_the_intensity_range(tmp_path, dtype, nodata):
    pixels = make_ramp(29300, 29700, dtype)
    pixels[:, :30] = nodata
    pixels[10, 40], pixels[20:22, 50:52], pixels[:, 60] = 32000, 31000, 11
    levels = read_levels(write_dataset(tmp_path, [pixels]))[:, 35]
    assert np.ptp(levels) > 160 and np.corrcoef(levels, RAMP[:, 35])[0, 1] > 0.999


def test_declared_nodata_value_maps_to_zero(tmp_path):
    pixels = make_ramp(100, 500, "u2")
    pixels[:, :30] = 12345
    levels = read_levels(write_dataset(tmp_path, [pixels], extratags=[(42113, "s", 0, "12345", True)]))
    assert not levels[:, :30].any() and abs(levels - EXPECTED_LEVELS)[:, 30:].max() < 4


def test_small_high_intensity_objects_keep_their_contrast(tmp_path):
    pixels = np.random.default_rng(0).integers(29300, 29320, (256, 256), np.uint16)
    pixels[10:14, 10:14], pixels[50:54, 50:54] = 29500, 29700
    levels = read_levels(write_dataset(tmp_path, [pixels]))
    assert abs(levels[11, 11] - 127.5) < 1 and levels[51, 51] == 255


def test_an_outlier_image_is_reported_and_does_not_set_the_range(tmp_path):
    images = [make_ramp(29300, 29700 - index, "u2") for index in range(9)] + [make_ramp(50000, 60000, "u2")]
    dataset = Dataset.open(write_dataset(tmp_path, images))
    assert dataset["train"].pixel_mapping.intensity_range[1] <= 29800
    assert [diagnostic.places for diagnostic in dataset.diagnostics if "--intensity-range" in diagnostic.message] == [
        ["9.tif"]
    ]
    assert read_levels(tmp_path, 9, intensity_range=(50000, 60000))[-1, -1] == 255


@pytest.mark.parametrize(("scale", "dtype"), [(257, "u2"), (1 / 255, "f4"), (1, "f4"), (1, "i8")])
def test_scaled_8_bit_values_are_recovered_exactly(tmp_path, scale, dtype):
    levels = np.random.default_rng(0).integers(90, 120, (48, 64))
    pixels = (levels * scale).astype(dtype)
    assert np.array_equal(read_levels(write_dataset(tmp_path, [pixels])), levels)
    assert np.array_equal(read_levels([(pixels, BOXES, LABELS)]), levels)
    assert np.array_equal(load_rgb_image(pixels)[..., 0], levels)


def test_float_rgb_images_in_a_sequence_store_no_range():
    image = torch.rand(3, 48, 64, generator=torch.Generator().manual_seed(0)) * 0.8
    assert Dataset.open([(image, BOXES, LABELS)])["train"].pixel_mapping == PixelMapping()
    assert np.array_equal(load_rgb_image(image / 8), (image / 8 * 255).round().permute(1, 2, 0))
    with pytest.raises(TercelError, match="normalized"):
        load_rgb_image((image - 0.45) / 0.22)


@pytest.mark.parametrize(
    ("min_value", "max_value", "dtype"), [(29300, 29700, "u2"), (-900, -300, "i2"), (20, 35, "f4")]
)
def test_without_a_stored_range_the_range_is_estimated_per_image(min_value, max_value, dtype):
    assert abs(load_rgb_image(make_ramp(min_value, max_value, dtype))[..., 0] - EXPECTED_LEVELS).max() < 1


def test_non_finite_pixels_saturate_and_an_all_infinite_image_is_rejected():
    pixels = make_ramp(20, 35, "f4")
    pixels[5, :3] = np.nan, np.inf, -np.inf
    assert load_rgb_image(pixels)[5, :3, 0].tolist() == [0, 255, 0]
    with pytest.raises(TercelError, match="NaN or infinite"):
        load_rgb_image(np.full((8, 8, 3), np.inf))


def test_map_from_uint8_inverts_the_mapping():
    levels = np.arange(256, dtype=np.uint8)
    for min_value, span in np.random.default_rng(0).uniform((-65535, 10), 65535, (50, 2)).tolist():
        assert np.array_equal(
            map_to_uint8(map_from_uint8(levels, (min_value, min_value + span)), (min_value, min_value + span)), levels
        )


def test_fine_tuning_inherits_the_initial_range_only_if_the_ranges_overlap():
    initial_mapping = PixelMapping((1000, 2000))
    assert inherit_intensity_range(PixelMapping((1100, 2020)), initial_mapping) == initial_mapping
    for mapping in (PixelMapping((1500, 3000)), PixelMapping((1400, 1500)), PixelMapping()):
        assert inherit_intensity_range(mapping, initial_mapping) == mapping


def test_the_weights_apply_the_range_to_every_input_and_a_resumed_run_keeps_it(tmp_path):
    dark_pixels = make_ramp(29300, 29500, "u2")
    dataset_root = write_dataset(tmp_path / "data", [make_ramp(29300, 29700, "u2"), dark_pixels])

    class InterruptCallback(tercel.Callback):
        def on_epoch_end(self, status):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        settings = {"model": "fasterrcnn-tiny", "image_size": 32, "epochs": 2, "val": False}
        tercel.train(dataset_root, out=tmp_path / "run", callbacks=[InterruptCallback()], **settings)
    model = tercel.load(tmp_path / "run")
    for image in (
        dataset_root / "1.tif",
        Image.fromarray(dark_pixels),
        dark_pixels,
        torch.tensor(dark_pixels.astype("f4"))[None],
    ):
        assert abs(model.predict(image).image[..., 0] - EXPECTED_LEVELS / 2).max() < 1

    format_1_mapping = PixelMapping((0, 32767))
    for path in (tmp_path / "run").glob("*.safetensors"):
        spec, state = load_weights(path)
        save_weights(path, spec.with_pixel_mapping(format_1_mapping), state)
    model = tercel.load(tercel.train(resume=tmp_path / "run"))
    assert np.array_equal(model.predict(dark_pixels).image[..., 0], (dark_pixels * np.float32(255 / 32767)).round())

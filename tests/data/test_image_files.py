"""HEIC images, and the pages, bands and layouts of TIFF files: each is decoded, reported or rejected."""

import base64

import numpy as np
import pytest
import tifffile
from PIL import Image
from support.files import format_diagnostics

from tercel import Dataset, TercelError
from tercel.data.imaging.image_io import count_pages, load_rgb_image, read_pages
from tercel.data.imaging.pixel_mapping import PixelMapping

BANDS = np.random.default_rng(0).integers(0, 256, (24, 40, 6), np.uint8)
RGB = BANDS[..., :3]
# Encoded with pillow-heif: 96×64 black pixels with a red 32×32 square at the top left, and EXIF orientation 6.
# As in an iPhone's files, the rotation is stored both in an `irot` box and in the EXIF block.
ROTATED_HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAaFtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAAADRpbG9jAAAA"
    "AERAAAIAAQAAAAABxQABAAAAAAAAADkAAgAAAAAB/gABAAAAAAAAACQAAAA4aWluZgAAAAAAAgAAABVpbmZlAgAAAAABAABodmMxAAAAABVpbmZl"
    "AgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAAA4GlwcnAAAADAaXBjbwAAAHhodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH/"
    "/wNwAAADAJAAAAMAAAMAHroCQGEAAQArQgEBA3AAAAMAkAAAAwAAAwAeoDCBBZbqSSmubgIaDAgAAAMAyAAAAwAIQGIAAQAHRAHBcrAiQAAAABNj"
    "b2xybmNseAABAA0ABoAAAAAUaXNwZQAAAAAAAABgAAAAQAAAABBwaXhpAAAAAAMICAgAAAAJaXJvdAMAAAAYaXBtYQAAAAAAAAABAAEFgQIDBIUA"
    "AAAaaXJlZgAAAAAAAAAOY2RzYwACAAEAAQAAAGVtZGF0AAAANSgBrwngIzaiP//70X3//tzHof61s3Sv/+UpO+/U+r//gYA0T//nzogPtotv/mhj"
    "UUPkVv+AAAAABkV4aWYAAE1NACoAAAAIAAEBEgADAAAAAQAGAAAAAAAA"
)


def write_label(path):
    path.with_suffix(".txt").write_text("0 0.5 0.5 0.4 0.4\n")
    return path


def test_a_heic_image_is_rotated_once_and_pillow_is_not_patched(tmp_path):
    write_label(tmp_path / "IMG_1.HEIC").write_bytes(ROTATED_HEIC)
    expected = np.zeros((96, 64, 3))
    expected[:32, 32:] = 255, 0, 0
    assert abs(Dataset.open(tmp_path)["train"][0].image - expected).mean() < 4
    assert "HEIF" not in Image.OPEN


@pytest.mark.parametrize("byte_count", [12, 200, len(ROTATED_HEIC) - 30])
def test_truncated_heic_error_includes_the_file_name(tmp_path, byte_count):
    (tmp_path / "a.heic").write_bytes(ROTATED_HEIC[:byte_count])
    with pytest.raises(TercelError, match=r"Cannot decode .*a\.heic"):
        load_rgb_image(tmp_path / "a.heic")


@pytest.mark.parametrize("compression", [None, "lzw", "zstd"])
@pytest.mark.parametrize("is_planar", [False, True])
@pytest.mark.parametrize(("dtype", "photometric"), [("u1", "minisblack"), (">u2", "rgb"), ("i2", "rgb"), ("f4", "rgb")])
def test_tiff_layouts_decode_to_the_same_values(tmp_path, dtype, photometric, is_planar, compression):
    pixels = (RGB.transpose(2, 0, 1) if is_planar else RGB).astype(dtype)
    options = {"planarconfig": "separate" if is_planar else "contig", "compression": compression, "tile": (16, 16)}
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric=photometric, predictor=bool(compression), **options)
    assert np.array_equal(load_rgb_image(tmp_path / "a.tif", PixelMapping((0, 255))), RGB)


@pytest.mark.parametrize(
    ("band_count", "options"),
    [
        (4, {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (4, {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
        (6, {"photometric": "minisblack", "planarconfig": "contig"}),
    ],
)
def test_extra_data_bands_require_a_selection(tmp_path, band_count, options):
    pixels = BANDS[..., :band_count]
    tifffile.imwrite(write_label(tmp_path / "a.tif"), pixels, **options)
    for data in (tmp_path, [(pixels, [[1, 1, 9, 9]], [0])]):
        with pytest.raises(TercelError, match="bands"):
            Dataset.open(data)
        assert np.array_equal(Dataset.open(data, bands=(4, 1, 2))["train"][0].image, pixels[..., [3, 0, 1]])
        assert np.array_equal(Dataset.open(data, bands=[4])["train"][0].image, pixels[..., [3, 3, 3]])
    with pytest.raises(TercelError, match=r"a\.tif.*band 7"):
        Dataset.open(tmp_path, bands=[7])


@pytest.mark.parametrize("file_name", ["a.tif", "a.png"])
def test_an_alpha_band_is_reported_unless_it_is_opaque(tmp_path, file_name):
    pixels = np.dstack([RGB, np.full(RGB.shape[:2], 255, np.uint8)])
    for is_listed in (False, True):
        pixels[:5, :, 3] = 0 if is_listed else 255
        Image.fromarray(pixels).save(write_label(tmp_path / file_name))
        dataset = Dataset.open(tmp_path)
        assert np.array_equal(dataset["train"][0].image, RGB) and ("alpha" in format_diagnostics(dataset)) == is_listed


def test_a_multi_page_tiff_requires_first_page_and_an_animation_is_reported(tmp_path):
    pages = [Image.fromarray(BANDS[..., index]) for index in range(3)]
    for name in ("a.tif", "a.gif", "a.png"):
        directory = tmp_path / name[2:]
        directory.mkdir()
        pages[0].save(write_label(directory / name), save_all=True, append_images=pages[1:])
        assert count_pages(directory / name) == 3
        assert np.array_equal(np.dstack([load_rgb_image(page)[..., 0] for page in read_pages(directory / name)]), RGB)
        dataset = Dataset.open(directory, first_page=name == "a.tif")
        assert np.array_equal(dataset["train"][0].image[..., 0], RGB[..., 0])
        assert f"first page or frame is read (--first-page confirms this) (1): {name}" in format_diagnostics(dataset)
    with pytest.raises(TercelError, match=r"a\.tif has 3 pages.*--first-page"):
        Dataset.open(tmp_path / "tif")


def test_pyramid_levels_and_previews_are_not_counted_as_pages(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(RGB[::4, ::4], subfiletype=1)
        writer.write(RGB)
        writer.write(RGB[::2, ::2], subfiletype=1)
    Image.fromarray(RGB).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[Image.fromarray(RGB[::2])])
    assert count_pages(tmp_path / "a.tif") == count_pages(tmp_path / "a.jpg") == 1
    assert np.array_equal(load_rgb_image(tmp_path / "a.tif"), RGB) and len(list(read_pages(tmp_path / "a.jpg"))) == 1


def test_a_smaller_undeclared_page_is_reported_and_not_rejected(tmp_path):
    thumbnail = Image.fromarray(RGB[::4, ::4])
    Image.fromarray(RGB).save(write_label(tmp_path / "a.tif"), save_all=True, append_images=[thumbnail])
    assert "only the first page" in format_diagnostics(Dataset.open(tmp_path))


def test_a_truncated_multi_page_tiff_is_rejected_at_every_length(tmp_path):
    path = tmp_path / "a.tif"
    with tifffile.TiffWriter(path) as writer:
        for index in range(3):
            writer.write(BANDS[:4, :4, index])
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(TercelError, match=r"a\.tif"):
            list(read_pages(path))

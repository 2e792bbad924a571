"""Decoding of rotated, high-bit-depth, corrupt and oversized image files."""

import struct

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support.files import (
    decode_instance_mask,
    format_diagnostics,
    get_labeled_boxes,
    make_coco_document,
    make_voc_xml,
    write_file,
    write_image,
    write_noise_image,
)

import tercel
from tercel import Dataset, TercelError, masks
from tercel.data.imaging.image_io import load_rgb_image
from tercel.data.readers.mask_files import read_mask_values
from tercel.data.transforms.functional import resize_label_map

STORED_SIZE = 40, 100


def write_rotated_dataset(root, annotations, declared_size=STORED_SIZE, orientation=6, **coco_fields):
    write_noise_image(root / "a.jpg", STORED_SIZE, orientation)
    image = {"id": 1, "file_name": "a.jpg", "height": declared_size[0], "width": declared_size[1]}
    return write_file(root / "labels.json", make_coco_document(annotations, [image], **coco_fields)).parent


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    path = write_noise_image(tmp_path / f"a.{suffix}", STORED_SIZE, orientation)
    with path.open("rb") as file:
        expected = np.array(ImageOps.exif_transpose(Image.open(file)))
    assert np.abs(load_rgb_image(path).astype(int) - expected).mean() < 1


def test_exif_frame_is_inferred_from_box_bounds(tmp_path):
    ambiguous_annotation, stored_frame_annotation, upright_frame_annotation = (
        {"bbox": [10, 5, 20, 10]},
        {"bbox": [60, 0, 10, 10]},
        {"bbox": [0, 60, 10, 10]},
    )
    assert get_labeled_boxes(write_rotated_dataset(tmp_path, [ambiguous_annotation], STORED_SIZE[::-1])) == [
        ("cat", [10, 5, 30, 15])
    ]
    assert get_labeled_boxes(write_rotated_dataset(tmp_path, [ambiguous_annotation, stored_frame_annotation]))[0] == (
        "cat",
        [25, 10, 35, 30],
    )
    assert get_labeled_boxes(write_rotated_dataset(tmp_path, [ambiguous_annotation, upright_frame_annotation]))[0] == (
        "cat",
        [10, 5, 30, 15],
    )
    with pytest.raises(TercelError, match=r"a\.jpg.*--exif-frame raw"):
        Dataset.open(write_rotated_dataset(tmp_path, [ambiguous_annotation]))
    assert get_labeled_boxes(tmp_path, exif_frame="raw") == [("cat", [25, 10, 35, 30])]
    assert get_labeled_boxes(tmp_path, exif_frame="upright") == [("cat", [10, 5, 30, 15])]
    dataset = Dataset.open(write_rotated_dataset(tmp_path, [ambiguous_annotation], orientation=3))
    assert get_labeled_boxes(dataset) == [("cat", [10, 5, 30, 15])] and "assumed upright" in format_diagnostics(dataset)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_masks_in_the_raw_frame_are_oriented_with_the_image(tmp_path, orientation):
    ids = np.zeros(STORED_SIZE, np.uint8)
    ids[5:15, 10:30] = 1
    shapes = [[[10, 5, 30, 5, 30, 15, 10, 15]], masks.encode_id_map(ids)[1]]
    root = write_rotated_dataset(
        tmp_path, [{"bbox": [10, 5, 20, 10], "segmentation": shape} for shape in shapes], orientation=orientation
    )
    exif = Image.Exif()
    exif[274] = orientation
    write_image(root / "a.jpg", ids * 255, exif=exif, quality=100)
    dataset = Dataset.open(root, exif_frame="raw")
    expected_mask = dataset["train"][0].image[..., 0] > 127
    assert np.array_equal(decode_instance_mask(dataset, 0), expected_mask) and np.array_equal(
        decode_instance_mask(dataset, 1), expected_mask
    )
    assert dataset["train"][0].masks.all()


def test_label_studio_polygons_are_rescaled_and_rectangles_are_unchanged(tmp_path):
    polygon = {"bbox": [50, 20, 50, 20], "segmentation": [[50, 20, 100, 20, 100, 40, 50, 40]]}
    dataset = Dataset.open(
        write_rotated_dataset(
            tmp_path, [{"bbox": [10, 5, 20, 10], "segmentation": []}, polygon], info={"contributor": "Label Studio"}
        )
    )
    assert (
        get_labeled_boxes(dataset) == [("cat", [10, 5, 30, 15]), ("cat", [20, 50, 40, 100])]
        and decode_instance_mask(dataset, 1).sum() == 1000
    )


def test_class_mask_of_the_stored_size_is_oriented_with_the_image(tmp_path):
    mask = np.zeros(STORED_SIZE, np.uint8)
    mask[5:15, 10:30] = 1
    write_noise_image(tmp_path / "images/a.jpg", STORED_SIZE, 6), write_image(tmp_path / "masks/a.png", mask)
    assert np.array_equal(Dataset.open(tmp_path)["train"][0].label_map, np.rot90(mask, -1))


def write_labeled_image(root, name, pixels, **options):
    write_file(root / f"{name.partition('.')[0]}.xml", make_voc_xml([("cat", [1, 1, 9, 9])], (0, 0)))
    return write_image(root / name, pixels, **options)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit_images_use_one_intensity_range_that_is_saved_with_the_weights(tmp_path, suffix):
    ramp = np.arange(256, dtype=np.uint16).reshape(16, 16)
    write_labeled_image(tmp_path / "16_bit", f"a.{suffix}", ramp * 257)
    assert np.array_equal(Dataset.open(tmp_path / "16_bit")["train"][0].image[..., 1], ramp)
    write_labeled_image(tmp_path / "12_bit", f"a.{suffix}", ramp * 16 + 15)
    dark_path = write_labeled_image(tmp_path / "12_bit", f"b.{suffix}", ramp)
    bright_sample, dark_sample = Dataset.open(tmp_path / "12_bit")["train"]
    assert (bright_sample.image.max(), dark_sample.image.max()) == (255, 16)
    run = tercel.train(
        tmp_path / "12_bit", model="fasterrcnn-tiny", image_size=32, epochs=1, val=False, out=tmp_path / "run"
    )
    assert tercel.load(run).predict(dark_path).image.max() == 16


@pytest.mark.parametrize(
    ("mode", "format"),
    [("L", "JPEG"), ("CMYK", "JPEG"), ("RGB", "WEBP"), ("RGB", "BMP"), ("P", "GIF"), ("CMYK", "TIFF"), ("RGBA", "TIFF")]
    + [(mode, "PNG") for mode in ("RGB", "RGBA", "LA", "P", "1")],
)
def test_image_format_is_detected_from_content(tmp_path, mode, format):
    pixels = np.zeros((32, 48, 3), np.uint8)
    pixels[:, 16:] = (255, 255, 255) if mode in ("L", "LA", "1") else (204, 102, 0)
    path = write_labeled_image(tmp_path, "a.jpg", pixels)
    options = {} if format == "TIFF" else {"quality": 100}
    Image.fromarray(pixels).convert(mode).save(path, format, **options)
    assert np.abs(Dataset.open(tmp_path)["train"][0].image.astype(int) - pixels).mean() < 2


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_corrupt_files_are_reported_and_skipped_up_to_the_limit(tmp_path, suffix):
    def corrupt_file(index, transform):
        write_file(tmp_path / f"{index}.{suffix}", transform((tmp_path / f"{index}.{suffix}").read_bytes()))

    for index in range(100):
        (
            write_noise_image(tmp_path / f"{index}.{suffix}"),
            write_file(tmp_path / f"{index}.xml", make_voc_xml([("cat", [1, 1, 9, 9])])),
        )
    corrupt_file(0, lambda content: content + b"trailing bytes")
    corrupt_file(1, lambda content: content[: len(content) * 3 // 4])
    assert len(Dataset.open(tmp_path)["train"]) == 99 and tercel.check(tmp_path).ok
    with pytest.raises(TercelError, match=rf"1\.{suffix}.*truncated"):
        tercel.evaluate(tercel.create_model("fasterrcnn-tiny", ["cat"]), tmp_path)
    corrupt_file(2, lambda content: b"")
    (tmp_path / f"3.{suffix}").unlink()
    with pytest.raises(TercelError, match=r"(?s)3 of 100 images.*--skip-bad"):
        Dataset.open(tmp_path)
    assert not tercel.check(tmp_path).ok
    assert len(Dataset.open(tmp_path, skip_bad=True)["train"]) == 97


def test_max_megapixels_replaces_the_pillow_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    write_labeled_image(tmp_path, "a.png", np.zeros((1000, 2000), np.uint8))
    assert Dataset.open(tmp_path)["train"][0].size == (1000, 2000) and Image.MAX_IMAGE_PIXELS == 100
    with pytest.raises(TercelError, match=r"2000×1000.*--max-megapixels"):
        Dataset.open(tmp_path, max_megapixels=1)


def test_mask_memory_is_independent_of_image_size(tmp_path):
    write_image(tmp_path / "a.png", np.zeros((3000, 4000), np.uint8))
    squares = [{"segmentation": [[x, 0, x + 900, 0, x + 900, 900, x, 900]]} for x in range(100)]
    write_file(tmp_path / "labels.json", make_coco_document(squares, [{"id": 1, "file_name": "a.png"}]))
    crops = Dataset.open(tmp_path)["train"][0].masks
    assert crops.all() and crops.nbytes < 2e6


def write_tiff(path, pixels, is_planar=False, is_rgb=True, extra_samples=()):
    """Write (H, W, bands) pixels in layouts that Pillow and OpenCV cannot write."""
    (height, width, bands), strip_count = pixels.shape, pixels.shape[2] if is_planar else 1
    body = (pixels.transpose(2, 0, 1) if is_planar else pixels).tobytes()
    strip_size = len(body) // strip_count
    tags = {256: [width], 257: [height], 258: [pixels.itemsize * 8] * bands, 259: [1], 262: [1 + is_rgb]}
    tags |= {
        273: range(8, 8 + len(body), strip_size),
        277: [bands],
        278: [height],
        279: [strip_size] * strip_count,
        284: [1 + is_planar],
    }
    tags |= ({338: extra_samples} if extra_samples else {}) | {339: [3 if pixels.dtype.kind == "f" else 1] * bands}
    ifd = struct.pack("<H", len(tags))
    for tag, values in tags.items():
        packed_values = struct.pack(f"<{len(values)}H", *values)
        if len(packed_values) > 4:
            packed_values, body = struct.pack("<I", 8 + len(body)), body + packed_values
        ifd += struct.pack("<HHI4s", tag, 3, len(values), packed_values)
    return write_file(path, b"II*\0" + struct.pack("<I", 8 + len(body)) + body + ifd + bytes(4))


RGB_PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
PIXELS_12_BIT = (RGB_PIXELS * (4095 / 255)).round().astype(np.uint16)


def add_opaque_alpha(pixels):
    return np.dstack([pixels, np.full(pixels.shape[:2], 65535, np.uint16)])


def test_16_bit_color_with_alpha_preserves_low_bits(tmp_path):
    png = write_file(tmp_path / "a.png", cv2.imencode(".png", add_opaque_alpha(PIXELS_12_BIT[..., ::-1]))[1].tobytes())
    assert np.array_equal(load_rgb_image(png), RGB_PIXELS)
    assert np.array_equal(load_rgb_image(write_tiff(tmp_path / "a.tif", PIXELS_12_BIT)), RGB_PIXELS)
    for extra_sample_type in range(3):
        assert np.array_equal(
            load_rgb_image(
                write_tiff(tmp_path / "a.tif", add_opaque_alpha(PIXELS_12_BIT), extra_samples=[extra_sample_type])
            ),
            RGB_PIXELS,
        )


def test_16_bit_color_masks_preserve_their_values(tmp_path):
    def round_trip_pixels(pixels):
        return read_mask_values(
            write_tiff(tmp_path / "a.tif", add_opaque_alpha(np.array([pixels], np.uint16)), extra_samples=[2])
        )[0].tolist()

    assert round_trip_pixels([[0] * 3, [1] * 3, [300] * 3]) == [[0, 1, 300]]
    assert round_trip_pixels([[0] * 3, [65535] * 3]) == [[0, 255]]
    assert round_trip_pixels([[128, 0, 1]]) == round_trip_pixels([[128 * 257, 0, 257]]) == [[0x800001]]


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_truncated_tiff_is_reported_as_corrupt(tmp_path):
    path = write_tiff(tmp_path / "a.tif", RGB_PIXELS)
    with pytest.raises(TercelError, match=r"a\.tif: it is a corrupt TIFF"):
        load_rgb_image(write_file(path, path.read_bytes()[:100]))


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("mode", ["L", "P", "RGBA"])
def test_pillow_pixel_limit_does_not_apply_to_tiff(tmp_path, monkeypatch, mode, compression):
    image, path = Image.fromarray(RGB_PIXELS).convert(mode), tmp_path / "a.tif"
    image.save(path, compression=compression)
    expected = read_mask_values(path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.array_equal(load_rgb_image(path), image.convert("RGB"))
    np.testing.assert_equal(read_mask_values(path), expected)


def test_corrupt_avif_error_includes_the_file_name(tmp_path):
    content = write_image(tmp_path / "a.avif", RGB_PIXELS).read_bytes()
    start = content.index(b"mdat") + 4
    with pytest.raises(TercelError, match=r"Cannot decode .*a\.avif"):
        load_rgb_image(write_file(tmp_path / "a.avif", content[:start].ljust(len(content), b"\0")))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_pil_images_are_oriented_like_their_files(tmp_path, suffix):
    path = write_noise_image(tmp_path / f"a.{suffix}", STORED_SIZE, 6)
    with path.open("rb") as file:
        assert np.abs(load_rgb_image(Image.open(file)).astype(int) - load_rgb_image(path)).mean() < 1


def test_pil_image_with_corrupt_exif_and_bfloat16_tensor_are_accepted():
    image = Image.fromarray(RGB_PIXELS)
    image.info["exif"] = b"Exif\0\0not a header"
    assert np.array_equal(load_rgb_image(image), RGB_PIXELS)
    assert np.array_equal(load_rgb_image(torch.tensor(RGB_PIXELS).permute(2, 0, 1).bfloat16()), RGB_PIXELS)


@pytest.mark.parametrize(
    ("source_width", "target_width"), [(7, 3), (3, 8), (8, 4), (40_000, 2048), (70_000, 400), (2048, 40_000)]
)
def test_resize_label_map_samples_pixel_centers(source_width, target_width):
    labels = np.tile(np.arange(source_width) % 30_000, (2, 1)).astype(np.int16)
    expected = np.array([[int((x + 0.5) * source_width / target_width) % 30_000 for x in range(target_width)]] * 3)
    assert np.array_equal(resize_label_map(labels, (3, target_width)), expected)
    assert np.array_equal(resize_label_map(labels.T, (target_width, 3)), expected.T)

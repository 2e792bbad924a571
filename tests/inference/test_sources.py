"""Every source file is processed or reported as skipped, and each prediction is paired with its input image."""

import csv
import json
import logging

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageSequence
from support.blobs import create_blob_model, get_expected_rows, make_scene, to_sorted_rows
from support.files import write_file, write_image
from support.videos import write_video

import tercel
from tercel import TercelError
from tercel.utils.console import log


@pytest.fixture(scope="module")
def model():
    return create_blob_model("detection")


@pytest.fixture
def log_messages():
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler)
    yield messages
    log.removeHandler(handler)


def read_predicted_file_names(summary):
    return {result["file_name"] for result in json.loads((summary.path / "predictions.json").read_bytes())}


def write_multipage_image(path, page_count=3):
    path.parent.mkdir(exist_ok=True)
    pages = [Image.fromarray(make_scene(seed)) for seed in range(page_count)]
    pages[0].save(path, save_all=True, append_images=pages[1:], lossless=True)
    return path


@pytest.mark.parametrize("pattern", ["", "**/*"])
def test_every_source_file_is_processed_or_reported(model, tmp_path, log_messages, pattern):
    input_directory = tmp_path / "in"
    write_image(input_directory / "a.png", make_scene(0)), write_image(input_directory / "day/b.png", make_scene(1))
    for file_name in ("a.dng", "notes.txt", "day/c.cr2", "day/d.jpg", "day/no_suffix"):
        write_file(input_directory / file_name, "text")
    summary = tercel.predict(model, input_directory / pattern, out=tmp_path / "out")
    assert read_predicted_file_names(summary) == {"a.png", "day/b.png"}
    assert set(summary.skipped) == {str(input_directory / name) for name in ("a.dng", "notes.txt", "day/no_suffix")}
    assert len(summary.unreadable) == 2 and "c.cr2" in summary.unreadable[0] and "d.jpg" in summary.unreadable[1]
    (input_directory / "day/d.jpg").unlink()
    log_messages.clear()
    assert len(list(model.stream(input_directory / pattern))) == 2
    assert all(name in " ".join(log_messages) for name in ("a.dng", "notes.txt", "c.cr2", "no_suffix"))


def test_directories_that_a_pattern_matches_are_searched_or_listed(model, tmp_path):
    write_image(tmp_path / "in/day1/a.png", make_scene(0)), write_image(tmp_path / "in/day2/a.png", make_scene(1))
    summary = tercel.predict(model, tmp_path / "in/day*", out=tmp_path / "out")
    assert read_predicted_file_names(summary) == {"day1/a.png", "day2/a.png"}
    write_image(tmp_path / "in/day3.png", make_scene(2))
    summary = tercel.predict(model, tmp_path / "in/day*", out=tmp_path / "out")
    assert summary.images == 1 and set(summary.skipped) == {str(tmp_path / "in/day1"), str(tmp_path / "in/day2")}


@pytest.mark.parametrize("file_name", ["stack.tif", "animation.gif", "animation.png", "animation.webp"])
def test_each_page_has_a_prediction(model, tmp_path, file_name):
    path = write_multipage_image(tmp_path / "in" / file_name)
    predictions = [
        (prediction.frame, to_sorted_rows(prediction.labels, prediction.boxes))
        for prediction in model.stream(path.parent)
    ]
    assert predictions == [(index, get_expected_rows(make_scene(index))) for index in range(3)]
    summary = tercel.predict(model, path, out=path.parent, format=["drawn", "coco", "labelme"])
    assert summary.images == len(list((summary.path / f"{file_name}.pages").glob("*.jpg"))) == 3
    assert np.array_equal(Image.open(summary.path / f"labelme/{file_name}/000002.png"), make_scene(2))
    for source in (path, [path]):
        with pytest.raises(TercelError, match=r"multiple images.*stream"):
            model.predict(source)


def test_drawings_in_the_image_directory_are_not_sources(model, tmp_path):
    write_image(tmp_path / "a.png", make_scene(0)), write_image(tmp_path / "day/b.png", make_scene(1))
    write_video(tmp_path / "clip.mkv", range(2))
    tercel.predict(model, tmp_path, out=tmp_path, format=["drawn", "yolo"])
    shell_expansion = [*tmp_path.glob("*.*g"), *tmp_path.glob("day/*g"), *tmp_path.glob("clip.*")]
    for source in (tmp_path, tmp_path / "**/*", shell_expansion):
        summary = tercel.predict(model, source, out=tmp_path)
        assert read_predicted_file_names(summary) == {"a.png", "day/b.png", "clip.mkv"}
        assert {str(tmp_path / name) for name in ("a.jpg", "day/b.jpg", "clip.mp4")} <= set(summary.skipped)
    assert len(list(model.stream(tmp_path))) == 4
    assert len(list(model.stream(tmp_path / "yolo"))) == 4


def test_prelabeled_copy_is_a_source_if_its_original_is_not(model, tmp_path):
    tercel.predict(
        model, write_image(tmp_path / "images/a.png", make_scene(0)), out=tmp_path / "data", format="labelme"
    )
    write_image(tmp_path / "data/a.png", make_scene(1))
    summary = tercel.predict(model, tmp_path / "data", out=tmp_path / "out")
    assert read_predicted_file_names(summary) == {"a.png", "labelme/a.png"}


def test_drawings_in_the_image_directory_are_not_training_images(model, tmp_path):
    for index in range(3):
        write_image(tmp_path / f"images/{index}.png", make_scene(index))
        write_file(tmp_path / f"labels/{index}.txt", "0 0.5 0.5 0.5 0.5\n")
    tercel.predict(model, tmp_path / "images", out=tmp_path / "images")
    images = [sample.image for sample in tercel.Dataset.open(tmp_path)["train"]]
    assert np.array_equal(images, [make_scene(index) for index in range(3)])


@pytest.mark.parametrize("format_name", ["labelme", "yolo"])
def test_unreviewed_empty_drafts_are_not_background(model, tmp_path, format_name):
    tercel.predict(model, [make_scene(0), make_scene(1), make_scene(2) // 4], out=tmp_path, format=format_name)
    assert [len(sample.labels) > 0 for sample in tercel.Dataset.open(tmp_path / format_name)["train"]] == [True] * 2


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_copy_of_a_pil_image_keeps_its_orientation(model, tmp_path, suffix):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(make_scene(0)).save(path := tmp_path / f"a{suffix}", exif=exif)
    with Image.open(path) as image:
        assert np.abs(model.predict(image).image - np.rot90(make_scene(0), -1).astype(int)).mean() < 8


def generate_frames_in_shared_buffer(buffer_type, tmp_path):
    if buffer_type == "pages":
        with Image.open(write_multipage_image(tmp_path / "stack.tif", 6)) as stack:
            yield from ImageSequence.Iterator(stack)
        return
    array, image = np.empty_like(make_scene(0)), Image.fromarray(make_scene(0))
    for seed in range(6):
        array[:] = make_scene(seed)
        image.paste(Image.fromarray(array))
        yield {"array": array, "tensor": torch.from_numpy(array).permute(2, 0, 1), "pil": image}[buffer_type]


@pytest.mark.parametrize("buffer_type", ["array", "tensor", "pil", "pages"])
def test_frames_are_copied_before_their_buffer_is_reused(model, tmp_path, buffer_type):
    for predictions in (
        list(model.stream(generate_frames_in_shared_buffer(buffer_type, tmp_path))),
        model.predict(generate_frames_in_shared_buffer(buffer_type, tmp_path)),
        [model.predict(frame) for frame in generate_frames_in_shared_buffer(buffer_type, tmp_path)],
    ):
        assert [to_sorted_rows(prediction.labels, prediction.boxes) for prediction in predictions] == [
            get_expected_rows(make_scene(seed)) for seed in range(6)
        ]
        assert np.array_equal([prediction.image for prediction in predictions], [make_scene(seed) for seed in range(6)])
    summary = tercel.predict(
        model, generate_frames_in_shared_buffer(buffer_type, tmp_path), out=tmp_path / "out", format="yolo"
    )
    assert all(
        np.array_equal(Image.open(summary.path / f"yolo/images/{seed}.png"), make_scene(seed)) for seed in range(6)
    )


def test_csv_escapes_formulas_and_marks_non_ascii_file_names_as_utf_8(model, tmp_path):
    file_names = ["=SUM(1).png", "\uff1d1.png", "é.png"]
    paths = [write_image(tmp_path / "in" / name, make_scene(0)) for name in file_names]
    content = (tercel.predict(model, paths, out=tmp_path / "out", format="csv").path / "predictions.csv").read_bytes()
    assert content.startswith(b"\xef\xbb\xbf")
    file_column = {row["file"] for row in csv.DictReader(content.decode("utf-8-sig").splitlines())}
    assert file_column == {f"'{file_names[0]}", f"'{file_names[1]}", file_names[2]}

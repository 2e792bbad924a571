"""Video decoding, detection of truncated and corrupt files, and encoding of the annotated video."""

import sys
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from support.blobs import create_blob_model
from support.videos import FRAME_RATE, get_packet_ranges, make_frame, remux_video, write_video

import tercel
from tercel.errors import DataError, OutputError
from tercel.inference.video import read_frames

CONTAINERS = {
    "a.mp4": {"movflags": "faststart", "audio_codec": "aac"},
    "fragmented.mp4": {"movflags": "frag_keyframe+empty_moov"},
    "a.mov": {"movflags": "faststart", "codec": "mpeg4", "audio_codec": "pcm_s16le"},
    "a.mkv": {"audio_codec": "ac3"},
    "live.mkv": {"live": "1"},
    "a.webm": {"codec": "libvpx", "audio_codec": "libopus"},
    "a.avi": {"codec": "mjpeg", "pixel_format": "yuvj420p", "audio_codec": "pcm_s16le"},
    "h264.avi": {},
    "a.flv": {"audio_codec": "aac"},
    "a.wmv": {"codec": "wmv2", "audio_codec": "wmav2"},
    "a.ts": {"audio_codec": "aac"},
    "a.m2ts": {},
    "a.ogv": {"codec": "libvpx"},
}


@pytest.fixture(scope="module")
def model():
    return create_blob_model("detection")


def get_square_positions(path):
    return [int((pixels[24, :, 0] > 127).argmax()) for pixels, _ in read_frames(path)]


def get_frame_times(path):
    with av.open(str(path)) as container:
        return [frame.time for frame in container.decode(video=0)]


def draw_video(model, path):
    summary = tercel.predict(model, path, out=path.parent / "out", format="drawn")
    assert not summary.unreadable
    return summary.path / f"{path.stem}.mp4"


@pytest.mark.parametrize("name", [*CONTAINERS, "a.h264", "a.mpg"])
def test_intact_video_is_read_and_drawn_completely(model, tmp_path, name):
    path = write_video(tmp_path / name, **CONTAINERS.get(name, {"codec": "mpeg2video"} if "mpg" in name else {}))
    assert get_square_positions(path) == list(range(0, 120, 2))
    drawn_path = draw_video(model, path)
    assert np.diff(get_frame_times(drawn_path)) == pytest.approx(1 / FRAME_RATE, abs=0.002)
    with av.open(str(drawn_path)) as container:
        codec_context = container.streams.video[0].codec_context
        assert (codec_context.name, codec_context.pix_fmt, container.streams.video[0].frames) == ("h264", "yuv420p", 60)
        assert len(container.streams.audio) == ("audio_codec" in CONTAINERS.get(name, {}))
        if container.streams.audio:
            assert container.streams.audio[0].codec_context.name in ("aac", "opus")
            audio_samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
            assert len(audio_samples) == pytest.approx(96000, abs=4096)
            assert np.abs(np.fft.rfft(audio_samples[24000:72000])).argmax() == 440
    content = drawn_path.read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")


def test_audio_packets_are_copied_unchanged(model, tmp_path):
    def read_packets(path):
        with av.open(str(path)) as container:
            return [(packet.pts, bytes(packet)) for packet in container.demux(audio=0) if packet.size]

    path = write_video(tmp_path / "a.mp4", audio_codec="aac")
    assert read_packets(draw_video(model, path)) == read_packets(path)


def test_edit_list_hides_frames_without_an_error(tmp_path):
    path = remux_video(write_video(tmp_path / "a.mp4"), tmp_path / "trimmed.mp4", start_seconds=1)
    assert get_square_positions(path) == list(range(60, 120, 2))


def test_recording_that_starts_between_keyframes_is_intact(tmp_path):
    path = remux_video(write_video(tmp_path / "a.ts"), tmp_path / "late.ts", skipped_packet_count=5)
    assert get_square_positions(path) == list(range(40, 120, 2))


@pytest.mark.parametrize("file_name", ["a.mp4", "a.mkv", "a.avi"])
def test_variable_frame_rate_and_dropped_frames_keep_their_timestamps(model, tmp_path, file_name):
    timestamps = np.cumsum([0, *np.random.default_rng(0).integers(1, 9, 30)])
    path = write_video(tmp_path / file_name, timestamps.tolist(), **CONTAINERS[file_name] | {"audio_codec": None})
    assert get_frame_times(draw_video(model, path)) == pytest.approx(timestamps / FRAME_RATE, abs=0.001)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_flipped", [False, True])
def test_display_matrix_is_applied(tmp_path, degrees, is_flipped):
    path = write_video(
        tmp_path / "a.mp4", [0], configure_stream=lambda stream: stream.set_display_rotation(degrees, hflip=is_flipped)
    )
    expected = np.rot90(make_frame(0), degrees // 90)  # counterclockwise, then flipped
    expected = expected[:, ::-1] if is_flipped else expected
    ((pixels, _),) = read_frames(path)
    assert np.array_equal(pixels > 127, expected > 127)


@pytest.mark.parametrize(("degrees", "expected_ratio"), [(0, Fraction(4, 3)), (90, Fraction(3, 4))])
def test_anamorphic_video_keeps_its_aspect_ratio(model, tmp_path, degrees, expected_ratio):
    def configure_stream(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(degrees)

    with av.open(
        str(draw_video(model, write_video(tmp_path / "a.mp4", range(3), configure_stream=configure_stream)))
    ) as container:
        assert container.streams.video[0].sample_aspect_ratio == expected_ratio
        assert next(container.decode(video=0)).rotation == 0


def test_odd_size_is_predicted_unchanged_and_drawn_padded(model, tmp_path):
    path = write_video(tmp_path / "a.mkv", range(3), "ffv1", size=(63, 101), pixel_format="bgr0")
    assert all(
        np.array_equal(prediction.image, make_frame(prediction.frame, (63, 101))) for prediction in model.stream(path)
    )
    bgr_frame = cv2.VideoCapture(str(draw_video(model, path))).read()[1]
    assert bgr_frame.shape == (64, 102, 3) and bgr_frame[32, 16].tolist() == pytest.approx([0, 0, 255], abs=12)


def test_resolution_may_change_within_a_video(model, tmp_path):
    segment_paths = [write_video(tmp_path / f"{width}.ts", range(10), size=(64, width)) for width in (96, 160)]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(segment.read_bytes() for segment in segment_paths))
    assert [pixels.shape[1] for pixels, _ in read_frames(path)] == [96] * 10 + [160] * 10
    assert np.diff(get_frame_times(draw_video(model, path))) == pytest.approx([1 / FRAME_RATE] * 19)


def test_16_bit_grayscale_keeps_its_values(tmp_path):
    expected = np.arange(7000, 7000 + 64 * 64, dtype=np.uint16).reshape(64, 64)
    with av.open(str(path := tmp_path / "thermal.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 30, width=64, height=64, pix_fmt="gray16le")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(expected, "gray16le")) + stream.encode())
    assert np.array_equal(next(read_frames(path))[0], expected)


@pytest.mark.parametrize("file_name", CONTAINERS)
def test_truncation_is_reported_at_any_offset(tmp_path, file_name):
    path = write_video(tmp_path / file_name, **CONTAINERS[file_name])
    content, offsets = path.read_bytes(), [offset for offset, _ in get_packet_ranges(path) if offset]
    for truncated_size in np.random.default_rng(0).integers(offsets[0], offsets[-1], 8):
        path.write_bytes(content[:truncated_size])
        with pytest.raises(DataError, match=r"truncated|Cannot decode"):
            get_square_positions(path)


@pytest.mark.parametrize("file_name", ["a.mp4", "a.mkv", "a.avi", "a.flv", "a.ts"])
def test_zero_filled_tail_is_reported(tmp_path, file_name):
    path = write_video(tmp_path / file_name, **CONTAINERS[file_name])
    content = path.read_bytes()
    path.write_bytes(content[: get_packet_ranges(path)[40][0]].ljust(len(content), b"\0"))
    with pytest.raises(DataError, match="truncated or corrupt"):
        get_square_positions(path)


@pytest.mark.parametrize("file_name", ["a.mp4", "a.mkv", "a.avi"])
def test_trailing_data_is_not_reported_as_corruption(tmp_path, file_name):
    path = write_video(tmp_path / file_name, **CONTAINERS[file_name])
    path.write_bytes(path.read_bytes() + b"camera trailer" * 10 + bytes(100))
    assert len(get_square_positions(path)) == 60


def test_frames_after_a_corrupt_packet_are_predicted(model, tmp_path):
    path = write_video(tmp_path / "a.mp4")
    content, (offset, size) = bytearray(path.read_bytes()), get_packet_ranges(path)[30]
    content[offset : offset + size] = b"\xff" * size
    path.write_bytes(content)
    summary = tercel.predict(model, path, out=tmp_path / "out")
    assert 50 < summary.images < 60 and "corrupt near frame" in summary.unreadable[0]
    assert len(get_frame_times(summary.path / "a.mp4")) == summary.images


def test_frames_lost_from_a_transport_stream_are_reported(tmp_path):
    path = write_video(tmp_path / "a.ts")
    content, packet_ranges = path.read_bytes(), get_packet_ranges(path)
    path.write_bytes(content[: packet_ranges[30][0]] + content[packet_ranges[35][0] :])
    with pytest.raises(DataError, match="corrupt near frame"):
        get_square_positions(path)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
)
@pytest.mark.parametrize("file_name", ["playlist.mp4", "playlist.m3u8"])
def test_playlist_does_not_open_other_files(tmp_path, playlist, file_name):
    write_video(tmp_path / "other.ts")
    (tmp_path / file_name).write_text(playlist)
    with pytest.raises(DataError, match="a playlist"):
        next(read_frames(tmp_path / file_name))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a file size limit")
@pytest.mark.parametrize("size_fraction", [0.1, 0.99])
def test_failed_write_raises_and_leaves_no_video(model, tmp_path, size_fraction):
    import resource

    path = write_video(tmp_path / "a.mp4")
    size_limit = int(draw_video(model, path).stat().st_size * size_fraction)
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, original_limits[1]))
    try:
        with pytest.raises(OutputError, match=r"Cannot write .*a\.mp4"):
            tercel.predict(model, path, out=tmp_path / "full", format="drawn")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert not list((tmp_path / "full").iterdir())


def test_frame_over_the_encoder_limit_is_rejected(model, tmp_path):
    path = write_video(tmp_path / "a.mkv", [0], "ffv1", size=(16, 16400))
    with pytest.raises(OutputError, match=r"16400×16 pixels.*16,384"):
        draw_video(model, path)

"""Encoding drawn frames as H.264 in MP4, with the timestamps and the audio of their source."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tercel.data.files.manifest import ManifestWriter
from tercel.errors import OutputError
from tercel.inference.video import FrameInfo, get_start_time, open_video
from tercel.utils.file_io import make_output_error, write_atomically

if TYPE_CHECKING:
    from av.container import InputContainer, OutputContainer

MAX_SIDE = 16384
"""The maximum frame width and height of x264, in pixels."""

_ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "23", "colorspace": "smpte170m", "color_range": "tv"}
_BROWSER_AUDIO_CODECS = ("aac", "mp3", "opus", "flac")


def convert_to_yuv420p(rgb: NDArray[np.uint8]) -> NDArray[Any]:
    """Return the (3H/2, W) planes in limited-range BT.601. An odd side is padded by repeating its last pixels."""
    height, width = rgb.shape[:2]
    if height % 2 or width % 2:
        rgb = np.asarray(cv2.copyMakeBorder(rgb, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE))
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)


class VideoWriter(ExitStack):
    """A context manager that writes videos sequentially. Each file is written atomically."""

    def __init__(self, manifest: ManifestWriter) -> None:
        super().__init__()
        self._manifest = manifest
        self._path: Path | None = None

    def write(self, path: Path, source_path: Path, planes: NDArray[Any], info: FrameInfo) -> None:
        """Append `planes`, from `convert_to_yuv420p`. A new `path` closes the previous file."""
        if path != self._path:
            self.close()
            self._path = path
            self._encoder = self.enter_context(_open_encoder(path, source_path, planes, info, self._manifest))
        self._encoder.encode_frame(planes, info)


def _make_write_error(path: Path, reason: str | None, remedy: str) -> OutputError:
    return make_output_error(f"Cannot write {path}: {reason}. {remedy}.", path)


@contextmanager
def _open_encoder(
    path: Path, source_path: Path, planes: NDArray[Any], info: FrameInfo, manifest: ManifestWriter
) -> Iterator["_Encoder"]:
    import av

    height, width = planes.shape[0] * 2 // 3, planes.shape[1]
    if max(height, width) > MAX_SIDE:
        reason = f"its frames of {width}×{height} pixels exceed the H.264 encoder's limit of {MAX_SIDE:,} per side"
        raise _make_write_error(path, reason, "Resize the video, or choose a --format other than drawn")
    try:
        options = {"movflags": "+faststart"}
        with (
            open_video(source_path) as source,
            write_atomically(path) as temporary_path,
            av.open(f"file:{temporary_path.absolute()}", "w", "mp4", container_options=options) as output,
        ):
            yield (encoder := _Encoder(output, source, width, height, info))
            encoder.flush()
    except av.FFmpegError as error:
        raise _make_write_error(path, error.strerror, "Check the disk space, or choose another --out") from None
    manifest.record_file(path)


class _Encoder:
    """Interleaves encoded frames with the audio packets of `source`."""

    def __init__(
        self, output: "OutputContainer", source: "InputContainer", width: int, height: int, info: FrameInfo
    ) -> None:
        self.output = output
        self.stream = output.add_stream("libx264", info.frame_rate, _ENCODER_OPTIONS)
        self.stream.time_base = info.time_base
        codec_context = self.stream.codec_context
        codec_context.width, codec_context.height, codec_context.pix_fmt = width, height, "yuv420p"
        codec_context.time_base, codec_context.sample_aspect_ratio = info.time_base, info.sample_aspect_ratio
        codec_context.thread_type = "AUTO"
        self.durations: dict[int, int] = {}
        streams = (stream for stream in source.streams.audio if stream.codec_context is not None)
        streams = (stream for stream in streams if stream.codec_context.sample_rate)
        audio_streams = {stream.index: _add_audio_stream(output, stream) for stream in streams}
        self.audio_packets = _read_audio_packets(source, audio_streams)
        self.audio_time: Fraction | float = -inf

    def encode_frame(self, planes: NDArray[Any], info: FrameInfo) -> None:
        import av

        frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")  # resized by PyAV if the resolution changes
        frame.pts, frame.time_base, self.durations[info.pts] = info.pts, info.time_base, info.duration
        self._mux_video(frame)
        self._mux_audio(info.pts * info.time_base)

    def flush(self) -> None:
        self._mux_video(None)
        self._mux_audio(inf)

    def _mux_video(self, frame: Any) -> None:
        for packet in self.stream.encode(frame):
            packet.duration = self.durations.pop(packet.pts or 0)
            self.output.mux(packet)

    def _mux_audio(self, end_time: Fraction | float) -> None:
        while self.audio_time < end_time and (packet := next(self.audio_packets, None)) is not None:
            self.audio_time = packet.dts * packet.time_base
            self.output.mux(packet)


def _is_browser_audio(stream: Any) -> bool:
    return stream.codec_context.codec.canonical_name in _BROWSER_AUDIO_CODECS


def _add_audio_stream(output: "OutputContainer", stream: Any) -> Any:
    if _is_browser_audio(stream):
        return output.add_stream_from_template(stream)
    return output.add_stream("aac", 48000, layout="mono" if stream.codec_context.channels == 1 else "stereo")


def _read_audio_packets(source: "InputContainer", output_streams: dict[int, Any]) -> Iterator[Any]:
    """Yield the packets for `output_streams`, whose keys are stream indices in `source`."""
    import av

    last_dts = dict.fromkeys(output_streams, -inf)
    for packet in _demux_audio(source, list(output_streams)):
        stream_index = packet.stream.index
        if packet.dts is None or packet.dts <= last_dts[stream_index]:  # MP4 requires increasing timestamps
            continue
        last_dts[stream_index] = packet.dts
        packet.pts = packet.dts = packet.dts - round(get_start_time(source) / packet.time_base)
        try:
            frames = packet.decode()
        except av.FFmpegError:  # a corrupt packet would stop the muxer or a browser, so it leaves a gap instead
            continue
        if _is_browser_audio(packet.stream):
            packet.stream = output_streams[stream_index]
            yield packet
        else:
            for frame in frames:
                yield from output_streams[stream_index].encode(frame)
    for stream_index, stream in output_streams.items():
        if not _is_browser_audio(source.streams[stream_index]):
            yield from stream.encode(None)


def _demux_audio(source: "InputContainer", stream_indices: list[int]) -> Iterator[Any]:
    import av

    if stream_indices:
        with suppress(av.FFmpegError):  # `read_frames` reports a corrupt container
            yield from source.demux([source.streams[index] for index in stream_indices])

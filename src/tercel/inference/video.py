"""Decoding local video files with PyAV, which is imported on first use."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tercel.data.imaging.image_file import ORIENTATIONS
from tercel.data.imaging.image_io import apply_exif_orientation
from tercel.errors import DataError, format_count
from tercel.inference.containers import is_container_complete
from tercel.utils.concurrency import prefetch_map
from tercel.utils.console import log

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".avi", ".mkv", ".webm", ".wmv", ".asf", ".flv", ".ogv", ".mxf"),
    *(".mpg", ".mpeg", ".m2v", ".vob", ".ts", ".mts", ".m2ts", ".h264", ".264", ".h265", ".hevc", ".mjpeg", ".y4m"),
)
DEFAULT_FRAME_RATE = 25

# FFmpeg selects the demuxer by content, and those for playlists (hls, dash, concat) open other files and URLs.
_DEMUXERS = (
    "mov,avi,matroska,asf,flv,live_flv,ogg,mxf,mpeg,mpegts,mpegvideo,m4v,h264,hevc,"
    "mjpeg,jpeg_pipe,mpjpeg,yuv4mpegpipe,ivf,dv,dhav,nut,rm,gif"
)
_ORIENTATION_BY_FLIPS = {flips: orientation for orientation, flips in ORIENTATIONS.items()}


def is_video(file_name: str) -> bool:
    return file_name.lower().endswith(VIDEO_SUFFIXES)


@dataclass(frozen=True, slots=True)
class FrameInfo:
    """The timing and pixel shape of one frame. `pts` and `duration` are in units of `time_base` seconds."""

    pts: int
    duration: int
    time_base: Fraction
    frame_rate: Fraction
    sample_aspect_ratio: Fraction
    """The width of an upright pixel divided by its height."""


def _make_decode_error(path: Path, reason: str | None) -> DataError:
    return DataError(f"Cannot decode {path}: {reason}. Replace or remove the file.", parameter="sources", value=path)


@contextmanager
def open_video(path: Path) -> Iterator["InputContainer"]:
    """Open `path` for demuxing. FFmpeg opens no other file and no URL, whatever the content."""
    import av

    options = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "file"}
    try:
        container = av.open(f"file:{path.absolute()}", "r", container_options=options)
    except av.FFmpegError as error:
        reason = error.strerror if isinstance(error, OSError) else "it is truncated, a playlist, or not a video"
        raise _make_decode_error(path, reason) from None
    with container:
        yield container


def get_start_time(container: "InputContainer") -> Fraction:
    """Return the offset in seconds to subtract from all timestamps. MPEG-TS starts at an arbitrary time."""
    return Fraction(max(container.start_time or 0, 0), 1_000_000)


def estimate_frame_count(path: Path) -> int:
    """Return the frame count according to the header, for a progress bar."""
    with suppress(DataError), open_video(path) as container:  # reported by `read_frames`
        stream = container.streams.best("video")
        frame_rate = float(getattr(stream, "average_rate", None) or DEFAULT_FRAME_RATE)
        return max(round((container.duration or 0) / 1e6 * frame_rate), 1)
    return 1


def read_frames(path: Path) -> Iterator[tuple[NDArray[Any], FrameInfo]]:
    """Yield each upright frame of `path`, prefetched in a thread. Frames are RGB, except grayscale of over 8 bits.

    Raises:
        DataError: After the last decodable frame, if the file is truncated or corrupt.
    """
    with closing(_decode_video(path)) as frames:
        first_frame = next(frames)
        yield first_frame
        # The number of items is unknown, so the worker is given placeholders until it returns None.
        items = prefetch_map(lambda _: next(frames, None), iter(int, 1), lambda _: first_frame[0].nbytes, workers=1)
        with closing(items):
            yield from iter(items.__next__, None)


def _decode_video(path: Path) -> Generator[tuple[NDArray[Any], FrameInfo], None, None]:
    from av.video.reformatter import VideoReformatter

    with open_video(path) as container:
        decoder, reformatter = _Decoder(container, path), VideoReformatter()
        stream = decoder.stream
        time_base = _to_fraction(stream.time_base)
        frame_rate = _to_fraction(stream.guessed_rate or stream.average_rate or DEFAULT_FRAME_RATE)
        start_pts = round(get_start_time(container) / time_base)
        aspect_ratio, orientation = _to_fraction(stream.sample_aspect_ratio or 1), 1
        previous_info: FrameInfo | None = None
        for frame in decoder.decode_frames():
            if previous_info is None:
                orientation = _get_orientation(frame)
                aspect_ratio = 1 / aspect_ratio if orientation >= 5 else aspect_ratio
            timestamp = frame.dts if container.format.name == "avi" else frame.best_effort_timestamp  # AVI has no pts
            pts = None if timestamp is None else timestamp - start_pts
            if pts is None or (previous_info and pts <= previous_info.pts):  # raw streams, and clock resets in MPEG-TS
                pts = previous_info.pts + previous_info.duration if previous_info else 0
            duration = frame.duration if frame.duration > 0 else max(round(1 / (frame_rate * time_base)), 1)
            previous_info = FrameInfo(pts, duration, time_base, frame_rate, aspect_ratio)
            is_high_depth_gray = frame.format.name.startswith("gray") and frame.format.components[0].bits > 8
            output_frame = frame if is_high_depth_gray else reformatter.reformat(frame, format="rgb24", threads=1)
            yield apply_exif_orientation(np.ascontiguousarray(output_frame.to_ndarray()), orientation), previous_info
        decoder.check_complete()


class _Decoder:
    """Decodes the main video stream of `container`, continuing past corrupt packets."""

    def __init__(self, container: "InputContainer", path: Path) -> None:
        self.container, self.path = container, path
        streams = [stream for stream in container.streams.video if stream.codec_context is not None]
        streams = [stream for stream in streams if stream.disposition.attached_pic not in stream.disposition]
        if not streams:
            raise _make_decode_error(path, "it has no video stream in a supported codec")
        self.stream = max(streams, key=lambda stream: stream.codec_context.width * stream.codec_context.height)
        for stream in streams:
            if stream is not self.stream and stream.frames != 1:  # a single frame is a thumbnail
                problem = f"Video stream {stream.index} of {path} is skipped: only the largest stream is decoded."
                log.warning(f"{problem} Extract it with `ffmpeg -i IN -map 0:{stream.index} -c copy OUT`.")
        self.stream.codec_context.thread_type = "AUTO"
        self.frame_count = self.packet_count = 0
        self.starts_with_keyframe = True
        self.expected_dts, self.gap_packet_index, self.corrupt_packet_index = inf, inf, -inf
        self.first_error_index: int | None = None

    def decode_frames(self) -> Iterator["VideoFrame"]:
        import av

        try:
            for packet in self.container.demux(self.stream):
                if packet.size:  # an empty packet would flush the decoder
                    self._inspect_packet(packet)
                    yield from self._decode_packet(packet)
        except av.FFmpegError:
            self._record_error()
        yield from self._decode_packet(None)

    def _inspect_packet(self, packet: Any) -> None:
        if not self.packet_count:
            self.starts_with_keyframe = packet.is_keyframe
        self.packet_count += 1
        # MPEG-TS also flags the joins of intact concatenated segments, so a loss needs a gap in time as well.
        # The flag and the gap are a few packets apart.
        if packet.is_corrupt:
            self.corrupt_packet_index = self.packet_count
        if packet.dts is not None and packet.duration:
            if packet.dts > self.expected_dts + packet.duration / 2:
                self.gap_packet_index = self.packet_count
            self.expected_dts = packet.dts + packet.duration
        is_mpegts = self.container.format.name == "mpegts"
        if abs(self.corrupt_packet_index - self.gap_packet_index) <= 3 if is_mpegts else packet.is_corrupt:
            self._record_error()

    def _decode_packet(self, packet: Any) -> Iterator["VideoFrame"]:
        import av

        try:
            frames = self.stream.codec_context.decode(packet)
        except av.FFmpegError:
            self._record_error()
            return
        for frame in frames:
            if frame.is_corrupt:
                self._record_error()
            self.frame_count += 1
            yield frame

    def _record_error(self) -> None:
        # A recording of a live stream may start between keyframes, with packets that cannot be decoded.
        if self.first_error_index is None and (self.frame_count or self.starts_with_keyframe):
            self.first_error_index = self.frame_count

    def check_complete(self) -> None:
        """Raise `DataError` if frames are missing. The header's frame count is ignored: it includes trimmed frames."""
        if not self.frame_count:
            raise _make_decode_error(self.path, "it has no decodable frame")
        has_all_packets = self.packet_count >= sum(entry.size > 0 for entry in self.stream.index_entries)
        is_complete = has_all_packets and is_container_complete(self.path, self.container.format.name)
        if not is_complete or self.first_error_index is not None:
            detail = f" near frame {self.first_error_index:,};" if is_complete else ": only"
            decoded_text = f"{format_count(self.frame_count, 'frame')} could be decoded. Copy the file again."
            message = f"{self.path} is truncated or corrupt{detail} {decoded_text}"
            raise DataError(message, parameter="sources", value=self.path)


def _to_fraction(value: Any) -> Fraction:
    return Fraction(value.numerator, value.denominator)


def _get_orientation(frame: "VideoFrame") -> int:
    """Return the EXIF orientation nearest to the display matrix, which maps (x, y) to (ax + cy, bx + dy)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return _ORIENTATION_BY_FLIPS.get((1, c < 0, b < 0) if abs(b) > abs(a) else (0, a < 0, d < 0), 1)

"""Small video files with known content."""

from fractions import Fraction

import av
import numpy as np

FRAME_RATE = 30


def make_frame(index, size=(64, 160)):
    """Return an RGB frame with a red 32×32 square whose top left corner is at (2 * index, 8)."""
    pixels = np.zeros((*size, 3), np.uint8)
    pixels[8:40, 2 * index : 2 * index + 32, 0] = 255
    return pixels


def write_video(
    path,
    timestamps=range(60),
    codec="libx264",
    *,
    size=(64, 160),
    pixel_format="yuv420p",
    audio_codec=None,
    configure_stream=None,
    **container_options,
):
    """Write one frame per timestamp, in units of 1 / FRAME_RATE, and optionally 2 s of a 440 Hz tone."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=container_options) as container:
        stream = container.add_stream(codec, rate=FRAME_RATE)
        context = stream.codec_context
        context.height, context.width, context.pix_fmt, context.gop_size = *size, pixel_format, 20
        if configure_stream:
            configure_stream(stream)
        if audio_codec:
            audio_stream = container.add_stream(audio_codec, rate=48000, layout="mono", bit_rate=64000)
            samples = (np.sin(np.arange(96000) * 2 * np.pi * 440 / 48000) * 10000).astype(np.int16)
            for start in range(0, len(samples), 1920):
                chunk = av.AudioFrame.from_ndarray(samples[None, start : start + 1920], "s16", "mono")
                chunk.sample_rate, chunk.pts, chunk.time_base = 48000, start, Fraction(1, 48000)
                container.mux(audio_stream.encode(chunk))
            container.mux(audio_stream.encode())
        for index, timestamp in enumerate(timestamps):
            frame = av.VideoFrame.from_ndarray(make_frame(index, size), format="rgb24")
            frame.pts, frame.time_base = timestamp, Fraction(1, FRAME_RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def remux_video(source_path, output_path, start_seconds=0, skipped_packet_count=0):
    """Remux `source_path` to `output_path`, starting at `start_seconds`. An MP4 edit list skips earlier frames."""
    with av.open(str(source_path)) as source, av.open(str(output_path), "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        offset = int(start_seconds / source.streams.video[0].time_base)
        for packet in [packet for packet in source.demux(video=0) if packet.size][skipped_packet_count:]:
            packet.pts, packet.dts, packet.stream = packet.pts - offset, packet.dts - offset, stream
            output.mux(packet)
    return output_path


def get_packet_ranges(path):
    """Return the file offset and size of each video packet."""
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]

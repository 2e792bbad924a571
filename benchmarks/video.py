"""CPU time per frame to decode and to encode 720p video, against OpenCV's reader and its MPEG-4 Part 2 writer.

Usage: python benchmarks/video.py FRAME_DIRECTORY
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import cv2

from tercel.data.files.manifest import ManifestWriter
from tercel.inference.video import FrameInfo, read_frames
from tercel.inference.video_writer import VideoWriter, convert_to_yuv420p

SIZE, FRAME_COUNT = (1280, 720), 60


@contextmanager
def measure_cpu_time(title: str, path: Path) -> Iterator[None]:
    start = time.process_time()
    yield
    milliseconds = (time.process_time() - start) * 1000 / FRAME_COUNT
    print(f"{title}: {milliseconds:.1f} ms per frame, {path.stat().st_size / 1e6:.2f} MB")


def run_benchmark(frame_directory: Path, directory: Path) -> None:
    paths = sorted(frame_directory.glob("*.jpg"))[:FRAME_COUNT]
    frames = [cv2.resize(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), SIZE) for path in paths]
    mpeg4_path, h264_path = directory / "mpeg4.mp4", directory / "h264.mp4"
    with measure_cpu_time("OpenCV encode", mpeg4_path):
        opencv_writer = cv2.VideoWriter(str(mpeg4_path), cv2.VideoWriter.fourcc(*"mp4v"), 25, SIZE)
        for frame in frames:
            opencv_writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        opencv_writer.release()
    list(read_frames(mpeg4_path))  # imports PyAV
    with measure_cpu_time("Tercel encode", h264_path), VideoWriter(ManifestWriter()) as writer:
        for index, frame in enumerate(frames):
            info = FrameInfo(index, 1, Fraction(1, 25), Fraction(25), Fraction(1))
            writer.write(h264_path, mpeg4_path, convert_to_yuv420p(frame), info)
    with measure_cpu_time("OpenCV decode", h264_path):
        capture = cv2.VideoCapture(str(h264_path))
        while (frame := capture.read()[1]) is not None:
            cv2.cvtColor(frame, cv2.COLOR_BGR2RGB, frame)
    with measure_cpu_time("Tercel decode", h264_path):
        sum(1 for _ in read_frames(h264_path))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(Path(sys.argv[1]), Path(temporary_directory))

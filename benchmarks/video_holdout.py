"""Compare the validation score on video frames with the score on new scenes: python benchmarks/video_holdout.py SEED

The data is 40 synthetic clips of 6 frames (a panning camera, sensor noise). The baseline validates on random frames.
"""

import sys
import tempfile

import numpy as np

import tercel
from tercel import masks
from tercel.data.synthetic import CLASSES, draw_scene

SETTINGS = {"model": "fasterrcnn-tiny", "image_size": 96, "epochs": 12, "val_interval": 12, "threads": 1}


def make_frames(rng, clip_count, frame_count):
    frames = []
    for _ in range(clip_count):
        image, objects = draw_scene(rng)
        boxes = np.array([masks.measure_rle(shape)[0] for _, shape in objects])
        for offset in range(frame_count):
            view = image[offset : offset + 120, offset : offset + 152]
            pixels = (view + rng.normal(0, 3, view.shape)).clip(0, 255).astype(np.uint8)
            frames.append((pixels, boxes - offset, [label for label, _ in objects]))
    return frames


def main(seed):
    rng = np.random.default_rng(seed)
    frames, new_scenes = make_frames(rng, 40, 6), make_frames(rng, 200, 1)
    shuffled = [frames[index] for index in rng.permutation(len(frames))]
    for name, data in {"grouped": frames, "random frames": {"train": shuffled[36:], "val": shuffled[:36]}}.items():
        dataset = tercel.Dataset.open(data, classes=CLASSES)
        with tempfile.TemporaryDirectory() as output_directory:
            run = tercel.train(dataset, out=output_directory, seed=seed, **SETTINGS)
            low, high = tercel.report(run, data=dataset).intervals["box"]
            new_ap = tercel.evaluate(run, new_scenes, threads=1)["box"]["AP"]
        print(f"seed {seed}, {name}: AP {run.scores['box']['AP']:.3f} [{low:.3f}, {high:.3f}], new scenes {new_ap:.3f}")


if __name__ == "__main__":
    main(int(sys.argv[1]))

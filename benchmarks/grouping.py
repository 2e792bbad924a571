"""Time the grouping of near-duplicates, and count its merges on BCCD: python benchmarks/grouping.py [BCCD]

The images are random 1/f textures. One in ten is a flipped, noisy copy of another, under an unrelated name.
"""

import sys
import time

import cv2
import numpy as np

import tercel
from tercel.data.annotations import ImageRecord
from tercel.data.deduplication.fingerprint import compute_fingerprint
from tercel.data.deduplication.grouping import group_images
from tercel.data.deduplication.provenance import Provenance

AMPLITUDES = 400 / np.hypot(*np.indices((64, 64)) + 0.7)


def make_records(rng, count):
    records = []
    for index in range(count):
        if index % 10 != 1:
            texture = cv2.idct(rng.normal(size=(64, 64)) * AMPLITUDES) + 128
        else:
            texture = texture[:, ::-1] + rng.normal(0, 3, texture.shape)
        fingerprint = compute_fingerprint(texture.clip(0, 255).astype(np.uint8))
        records.append(ImageRecord(f"{rng.integers(1 << 60):x}.png", "", fingerprint=fingerprint))
    return records


def main(bccd_path=None):
    cv2.setNumThreads(1)
    all_records = make_records(np.random.default_rng(0), 118_000)
    for count in (11_800, 118_000):
        records, start_time = all_records[:count], time.process_time()
        groups = group_images(records)
        seconds, recall = time.process_time() - start_time, (groups[::10] == groups[1::10]).mean()
        false_merges = count - round(recall * count / 10) - len(np.unique(groups))
        megabytes = len(Provenance().extend(records, []).train) * 4 / 3e6
        print(f"{count:,}: {seconds:.1f} CPU s, recall {recall:.4f}, {false_merges} false merges, {megabytes:.1f} MB")
    if bccd_path:
        records = [record for split in tercel.Dataset.open(bccd_path).values() for record in split.records]
        groups = group_images(records)
        print(f"BCCD: {len(records)} images in {len(np.unique(groups))} groups")
        for group in np.flatnonzero(np.bincount(groups) > 1):
            print(*(records[index].name for index in np.flatnonzero(groups == group)))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Score a run and its exported files: python benchmarks/exports.py RUN DATA"""

import sys
import tempfile

import numpy as np

import tercel
from tercel.evaluation.evaluator import get_primary_metric


def use_batch_size_three(model):
    """Run each image last in a batch with its two flipped copies, because a batch needs images of one size."""
    session = model.predictor.session

    def run_batches(images):
        outputs = [session.run(np.stack([image[::-1], image[:, ::-1], image])) for image in images]
        return {name: np.stack([output[name][-1] for output in outputs]) for name in outputs[0]}

    model.predictor.session = session._replace(run=run_batches)
    return model


def use_batch_size_one(model):
    model.predictor._get_batch_size = lambda _: 1
    return model


run, data = sys.argv[1:]
with tempfile.TemporaryDirectory() as output_directory:
    source = tercel.load(run, precision="fp32", device="cpu")
    export_scores = []
    for format in ("onnx", "openvino"):
        path = tercel.export(run, format, out=output_directory).path
        export_scores += [
            get_primary_metric(tercel.evaluate(set_batch_size(tercel.load(path)), data))
            for set_batch_size in (use_batch_size_one, use_batch_size_three)
        ]
    quantized = tercel.export(run, "openvino", out=output_directory, precision="int8", data=data)
    score = get_primary_metric(quantized.source_scores)
    changes = [
        f"{export_score - score:+.4f}" for export_score in (*export_scores, get_primary_metric(quantized.scores))
    ]
    print(f"| `{source.spec.name}` | {score:.3f} | {' | '.join(changes)} |")

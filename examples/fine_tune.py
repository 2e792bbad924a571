"""Fine-tune on your own labels, and draw the result: python examples/fine_tune.py DATA IMAGE [WEIGHTS]"""

import argparse

import tercel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("image")
parser.add_argument("weights", nargs="?", help="a run directory, or a file from Tercel, torchvision or PaddleDetection")
arguments = parser.parse_args()

run = tercel.train(arguments.data, weights=arguments.weights, patience=5)
print(f"Open {run.path / 'report.html'} for the error analysis.")

prediction = tercel.load(run).predict(arguments.image)
for name, score, box in zip(prediction.names, prediction.scores, prediction.boxes, strict=True):
    print(name, f"{score:.2f}", box.round())
prediction.draw().save(run.path / "drawn.jpg")

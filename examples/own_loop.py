"""A custom training loop on in-memory data: bright squares on noise."""

import numpy as np
import torch

import tercel


def make_item(rng):
    image = rng.integers(0, 100, (128, 160, 3), np.uint8)
    boxes = [[x, y, x + 30, y + 30] for x, y in rng.integers(0, 95, (rng.integers(4), 2))]
    for x1, y1, x2, y2 in boxes:
        image[y1:y2, x1:x2] = rng.integers(130, 256, 3)
    return image, boxes, [0] * len(boxes)


rng = np.random.default_rng(0)
items = {"train": [make_item(rng) for _ in range(64)], "val": [make_item(rng) for _ in range(16)]}
data = tercel.Dataset.open(items, classes=["square"])

device = "cuda" if torch.cuda.is_available() else "cpu"
network = tercel.create_model("fasterrcnn-tiny", classes=data.classes).to(device)
optimizer = torch.optim.AdamW(network.parameters(), lr=1e-3)
loader = tercel.Loader(data["train"], batch_size=4, transform=tercel.Augment(network.framing, "light"))

for epoch in range(5):
    for batch in loader:
        losses = network(batch.to(device))
        optimizer.zero_grad()
        losses.total.backward()
        optimizer.step()
    print(f"epoch {epoch + 1}: loss {losses.total.item():.3f}")

model = tercel.Model(network)
print("box AP50:", tercel.evaluate(model, data)["box"]["AP50"])
print(model.predict(items["val"][0][0]).boxes)

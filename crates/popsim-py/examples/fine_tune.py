"""Fine-tunes a PyTorch model on the simulated IPU, in half precision, and evaluates it after each epoch.

A classifier of handwritten digits (data: E. Alpaydin and C. Kaynak, CC BY 4.0) learns to read them in a mirror.
"""

from pathlib import Path

import popsim
import torch
from torch import nn

DIGITS = Path(__file__).parents[2] / "popsim/data/digits.txt"
BATCH_SIZE = 32
EPOCHS = 6


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    rows = torch.tensor(
        [[int(digit, 17) for digit in line if digit != " "] for line in DIGITS.read_text().splitlines()]
    )
    return rows[:, 1:].reshape(-1, 1, 8, 8) / 16, rows[:, 0]


def pretrained(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    features = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten())
    head = nn.Sequential(nn.Linear(576, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 10))
    model = nn.Sequential(features, head)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(40):
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(model(images), labels))
        optimizer.step()
    features.requires_grad_(False)
    return model


def main() -> tuple[float | None, float]:
    """Gives the accuracy as popsim finds it, and as PyTorch does with the weights copied back."""
    torch.manual_seed(0)
    images, labels = digits()
    model = pretrained(images[:1440], labels[:1440])
    mirrored = images.flip(-1)
    held_out = {"input": mirrored[1440:], "labels": labels[1440:]}

    session = popsim.TrainingSession(
        model,
        example_inputs=mirrored[:BATCH_SIZE],
        half=True,
        loss="cross-entropy",
        optimizer="adamw",
        lr=3e-3,
        weight_decay=0.01,
        spare_biases_and_norms=True,
        schedule="cosine",
        warmup=0.1,
        total_steps=EPOCHS * 1440 // BATCH_SIZE,
    )
    for epoch in range(EPOCHS + 1):
        for rows in torch.randperm(1440).split(BATCH_SIZE) if epoch else []:
            session.step({"input": mirrored[rows], "labels": labels[rows]})
        found = session.evaluate(held_out)
        print(f"After {epoch} epochs: loss {found.loss:.3f}, accuracy {found.accuracy:.1%}")
    print(f"A step takes {session.profile().device_seconds * 1e6:.0f} µs on the IPU.")

    session.copy_weights_to(model)
    is_right = model.eval()(held_out["input"]).argmax(1) == held_out["labels"]
    return found.accuracy, float(is_right.float().mean())


if __name__ == "__main__":
    main()

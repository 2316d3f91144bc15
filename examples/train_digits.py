"""Train a small mobile network on scikit-learn's handwritten digits, with and without the back end.

    python examples/train_digits.py [--steps 300]

The images are those of the UCI repository (Alpaydin and Kaynak, 1998), which scikit-learn ships.
"""

import argparse
import statistics
import time

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

BATCH = 64
HELD_OUT = 400


def unit(channels: int, filters: int, size: int = 1, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(channels, filters, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters), nn.ReLU6())


def network() -> nn.Sequential:
    layers = [unit(1, 32, 3), unit(32, 32, 3, groups=32), unit(32, 64), unit(64, 64, 3, 2, groups=64), unit(64, 128)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(128, 10))


def shuffled_digits() -> tuple[Tensor, Tensor]:
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    return torch.tensor(digits.images / 16, dtype=torch.float32)[order, None], torch.tensor(digits.target)[order]


def train(steps: int, backend: str | None) -> tuple[float, float]:
    """The accuracy on the images that were held out, and the seconds of a typical step."""
    torch.manual_seed(0)
    (images, labels), model = shuffled_digits(), network()
    run = torch.compile(model, backend=backend) if backend else model
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, total_steps=steps)
    seconds = []
    for _ in range(steps):
        start, batch = time.perf_counter(), torch.randint(HELD_OUT, len(labels), (BATCH,))
        optimizer.zero_grad()
        functional.cross_entropy(run(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
        seconds.append(time.perf_counter() - start)
    model.eval()
    with torch.no_grad():
        is_right = run(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
    return float(is_right.float().mean()), statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    for backend in None, "slidewin":
        accuracy, seconds = train(steps, backend)
        print(f"{backend or 'eager':8}  accuracy {accuracy:.1%}, {seconds * 1e3:.1f} ms a step")


if __name__ == "__main__":
    main()

"""Trains a ResNet-18 with and without convtune on a GPU, and compares the losses and running statistics.

Usage: python scripts/checks/training.py [--steps N]

Training magnifies any change of rounding. So the yardstick is PyTorch itself in the other layout, which also
changes nothing but rounding. The exit status is 1 if convtune is more than three times as far off as that.
"""

import argparse
import copy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import torch
import torchvision
from torch import Tensor, nn

import tuner


def train(model: nn.Module, images: Tensor, labels: Tensor, steps: int) -> list[Tensor]:
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9), []
    for step in range(steps):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(images[step % len(images)]), labels[step % len(images)])
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    statistics = [buffer.flatten() for buffer in model.buffers() if buffer.is_floating_point()]
    return [torch.stack(losses), torch.cat(statistics)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    model, labels = torchvision.models.resnet18(num_classes=10).cuda(), torch.randint(10, (50, 32)).cuda()
    images = torch.randn(50, 32, 3, 64, 64).cuda() + 0.1 * torch.randn(10, 3, 64, 64).cuda()[labels]
    expected = train(copy.deepcopy(model), images, labels, steps)
    found = {
        "channels last": train(
            copy.deepcopy(model).to(memory_format=torch.channels_last), images, labels, steps
        )
    }
    tuner.torch.enable()
    copy.deepcopy(model)(images[0]).sum().backward()  # so that the kernels compile side by side
    tuner.wait()
    tuner.torch.enable(force=True)
    found["convtune"] = train(copy.deepcopy(model), images, labels, steps)
    found["fused"] = train(tuner.torch.convert(model, fuse=True, force=True), images, labels, steps)
    print(f"PyTorch's loss goes from {expected[0][0]:.3f} to {expected[0][-1]:.3f}")
    distances = {}
    for name, results in found.items():
        distances[name] = torch.tensor(
            [(a - b).norm() / b.norm() for a, b in zip(results, expected, strict=True)]
        )
        print("{}: losses are {:.1e} apart, running statistics {:.1e}".format(name, *distances[name]))
    return int(not all((distance <= 3 * distances["channels last"]).all() for distance in distances.values()))


if __name__ == "__main__":
    sys.exit(main())

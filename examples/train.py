"""Trains a small network with deformable convolution and CARAFE to find discs in noise."""

import torch
from torch import Tensor, nn

from tvmops.torch import CARAFEPack, LeakyReLU, accelerate
from tvmops.torch.mmcv import ModulatedDeformConv2dPack


def network() -> nn.Module:
    layers = nn.Sequential(
        nn.Conv2d(1, 16, 3, stride=2, padding=1),
        LeakyReLU(0.1),
        ModulatedDeformConv2dPack(16, 16, 3, padding=1),
        LeakyReLU(0.1),
        nn.Conv2d(16, 16, 5, padding=2, groups=16),
        CARAFEPack(16, scale_factor=2, compressed_channels=8),
        nn.Conv2d(16, 1, 1),
    )
    return accelerate(layers)  # which takes over the depthwise layer


def discs(count: int, side: int = 32) -> tuple[Tensor, Tensor]:
    """Noisy images of one disc each, and the discs alone."""
    y, x, radius = torch.rand(3, count, 1, 1, 1)
    grid = torch.linspace(0, 1, side)
    inside = (grid[:, None] - y) ** 2 + (grid - x) ** 2 < (0.15 + 0.2 * radius) ** 2
    return inside + 0.7 * torch.randn(count, 1, side, side), inside.float()


def main(steps: int = 150) -> float:
    torch.manual_seed(0)
    model = network().to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(steps):
        images, truth = discs(8)
        loss = nn.functional.binary_cross_entropy_with_logits(model(images), truth)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 25 == 0:
            print(f"step {step:3}: loss {loss.item():.3f}")
    with torch.no_grad():
        images, truth = discs(64)
        found = model(images) > 0
    overlap = float((found & truth.bool()).sum() / (found | truth.bool()).sum())
    print(f"intersection over union on new images: {overlap:.2f}")
    return overlap


if __name__ == "__main__":
    main()

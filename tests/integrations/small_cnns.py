"""The blocks that mark three families of CNN, without torchvision."""

import torch
from architectures import unit
from torch import nn


class Classifier(nn.Sequential):
    def __init__(self, *blocks, channels):
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)
        super().__init__(unit(3, 16, stride=2), *blocks, *head)


class Joined(nn.ModuleList):
    """Runs branches on one input, and joins their results."""

    def __init__(self, join, *branches):
        super().__init__(branches)
        self.join = join

    def forward(self, x):
        return self.join(*(branch(x) for branch in self))


def concat(*parts):
    return torch.cat(parts, 1)


class SqueezeExcite(Classifier):
    def __init__(self):
        def block(size, activation, gate):
            squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 8, 1), activation()
            excite = nn.Sequential(*squeeze, nn.Conv2d(8, 32, 1), gate())
            body = nn.Sequential(
                unit(16, 32, 1, activation),
                unit(32, 32, size, activation, groups=32),
                Joined(torch.mul, excite, nn.Identity()),
                unit(32, 16, 1, nn.Identity),
            )
            return Joined(torch.add, nn.Identity(), body)

        blocks = block(3, nn.SiLU, nn.Sigmoid), block(5, nn.Hardswish, nn.Hardsigmoid)
        super().__init__(*blocks, channels=16)


class Dense(Classifier):
    def __init__(self):
        def normed(channels, *rest):
            return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(), *rest)

        def layer(channels):
            grow = normed(channels, unit(channels, 16, 1), nn.Conv2d(16, 8, 3, padding=1))
            return Joined(concat, nn.Identity(), grow)

        transition = normed(32, nn.Conv2d(32, 16, 1), nn.AvgPool2d(2))
        super().__init__(layer(16), layer(24), transition, normed(16), channels=16)


class Inception(Classifier):
    def __init__(self):
        factored = nn.Sequential(
            unit(16, 8, 1), Joined(concat, unit(8, 8, (1, 7)), unit(8, 8, (7, 1)))
        )
        pooled = nn.Sequential(nn.AvgPool2d(3, 1, 1), unit(16, 8, 1))
        mixed = Joined(concat, unit(16, 8, 1), factored, pooled)
        reduced = Joined(concat, unit(32, 16, stride=2), nn.MaxPool2d(3, 2, 1))
        super().__init__(mixed, reduced, channels=48)

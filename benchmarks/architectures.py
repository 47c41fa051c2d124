"""Makes the PyTorch module of a `zoo.Model`, and holds those that no library has."""

from __future__ import annotations

import importlib
import itertools
from typing import Any

import torch
import zoo
from torch import Tensor, nn
from torch.nn import functional


def build(model: zoo.Model, *, trained: bool = False, dtype: str = "float32") -> nn.Module:
    """Return a module that takes the model's feeds in order. Random weights are seeded."""
    torch.manual_seed(0)
    feeds, trained = model.feeds(1), trained and bool(model.hub)
    library, name, *part = model.builder.split(".")
    if library == "transformers":
        kind = getattr(importlib.import_module(library), name)
        if trained:
            whole = kind.from_pretrained(model.hub, dtype=torch.float32)
        else:
            whole = kind(kind.config_class(**model.config))
        whole.config.use_cache = False
        module = Positional(whole.get_submodule(".".join(part)), list(feeds))
    else:
        source = importlib.import_module(library.replace("torchvision", "torchvision.models"))
        module = getattr(source, name)(**model.config)
    module.eval().requires_grad_(False)
    if not trained:
        _vary_weights(module, feeds)
    return module.to(getattr(torch, dtype))


def _vary_weights(module: nn.Module, feeds: zoo.Feeds) -> None:
    """Replace the zeros and ones of a new module, which would hide a lost bias or gain."""
    for name, values in module.named_parameters():
        if "layer_scale" in name:
            values.uniform_(0.1, 0.5)
        elif values.min() == values.max():
            values.uniform_(*(0.3, 0.7) if values.max() else (-0.2, 0.2))

    def set_statistics(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        # Without the mean, a deep random network forgets its input. With much of it, or with
        # larger gains, it is chaotic, and float16 cannot be checked.
        mean = 0.15 * inputs[0].mean((0, 2, 3), keepdim=True)
        power = float((inputs[0] - mean).square().mean())
        norm.running_mean.copy_(mean.flatten())
        norm.running_var.uniform_(0.7 * power, 1.5 * power)

    norms = [layer for layer in module.modules() if hasattr(layer, "running_var")]
    hooks = [norm.register_forward_pre_hook(set_statistics) for norm in norms]
    if hooks:
        module(*map(torch.from_numpy, feeds.values()))
    for hook in hooks:
        hook.remove()


class Positional(nn.Module):
    """Gives a model of transformers plain arguments and results, as the exporters need."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = self.model(**dict(zip(self.names, inputs, strict=True)))
        return tuple(results[key] for key in ("logits", "pred_boxes") if key in results) or (
            results["last_hidden_state"],
        )


def unit(
    channels: int, filters: int, size: Any = 3, activation: Any = nn.ReLU, **options: Any
) -> nn.Module:
    """Return a convolution with its batch norm and activation."""
    padding = size // 2 if isinstance(size, int) else [side // 2 for side in size]
    conv = nn.Conv2d(channels, filters, size, padding=padding, bias=False, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(filters), activation())


class UNet(nn.Module):
    """A segmenter with bilinear upsampling."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256), classes: int = 4) -> None:
        super().__init__()

        def double(channels: int, filters: int) -> nn.Module:
            return nn.Sequential(unit(channels, filters), unit(filters, filters))

        self.down = nn.ModuleList(double(*pair) for pair in itertools.pairwise((3, *widths)))
        self.up = nn.ModuleList(double(a + b, b) for a, b in itertools.pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skipped = []
        for block in self.down[:-1]:
            skipped.append(block(x))
            x = functional.max_pool2d(skipped[-1], 2)
        x = self.down[-1](x)
        for block in self.up:
            x = functional.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
            x = block(torch.cat([skipped.pop(), x], 1))
        return self.head(x)


class SplitBlock(nn.Module):
    """Passes half of the channels through a residual pair, and joins every stage."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        half = filters // 2
        self.first = unit(channels, filters, 1, nn.SiLU)
        self.pair = nn.Sequential(unit(half, half, 3, nn.SiLU), unit(half, half, 3, nn.SiLU))
        self.last = unit(3 * half, filters, 1, nn.SiLU)

    def forward(self, x: Tensor) -> Tensor:
        kept, passed = self.first(x).chunk(2, 1)
        return self.last(torch.cat([kept, passed, passed + self.pair(passed)], 1))


class Yolo(nn.Module):
    """A detector with pyramid pooling, a top-down path, and boxes decoded on a grid."""

    BINS = 16

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128, 256), classes: int = 80) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(unit(a, b, 3, nn.SiLU, stride=2), SplitBlock(b, b))
            for a, b in itertools.pairwise((3, *widths))
        )
        fine, coarse = widths[-2:]
        self.pyramid = unit(3 * coarse, coarse, 1, nn.SiLU)
        self.merge = SplitBlock(coarse + fine, fine)
        self.heads = nn.ModuleList(nn.Conv2d(n, 4 * self.BINS + classes, 1) for n in widths[-2:])

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        fine = coarse = images
        for stage in self.stages:
            fine, coarse = coarse, stage(coarse)
        pooled = functional.max_pool2d(coarse, 5, 1, 2)
        coarse = self.pyramid(
            torch.cat([coarse, pooled, functional.max_pool2d(pooled, 5, 1, 2)], 1)
        )
        fine = self.merge(torch.cat([functional.interpolate(coarse, scale_factor=2), fine], 1))
        found = [self.decode(head(x)) for head, x in zip(self.heads, (fine, coarse), strict=True)]
        boxes, scores = (torch.cat(parts, 2) for parts in zip(*found, strict=True))
        return boxes, scores

    def decode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return corners as fractions of the image, and the classes' scores."""
        batch, channels, height, width = x.shape
        sides, scores = x.flatten(2).split([4 * self.BINS, channels - 4 * self.BINS], 1)
        bins, rows, columns = (torch.arange(n).to(x) for n in (self.BINS, height, width))
        reach = (sides.reshape(batch, 4, self.BINS, -1).softmax(2) * bins[:, None]).sum(2)
        centres = torch.stack(torch.meshgrid(rows, columns, indexing="ij")).flatten(1) + 0.5
        boxes = torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1)
        return boxes / width, scores.sigmoid()

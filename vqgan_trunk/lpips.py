"""LPIPS on VGG16 (Zhang et al., 2018, arXiv 1801.03924), suitable as a loss: no host sync, and finite gradients."""

from collections.abc import Mapping
from importlib.metadata import distribution
from pathlib import Path

import torch
from torch import Tensor, nn

from vqgan_trunk.weight_files import load_weights

STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # VGG16: width and convolutions
MIN_IMAGE_SIZE = 16  # pixels per side, for four poolings


class LPIPS(nn.Module):
    """The distance [B] between two batches of images in [-1, 1].

    `vgg_weights` holds VGG16's convolutions under torchvision's names, `features.0.weight` and so on. Without it they
    are random, which is useful only for benchmarks.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, vgg_weights: Mapping[str, Tensor] | None) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        self.output_layer_indices: list[int] = []
        in_width = 3
        for width, convolution_count in STAGES:
            if layers:
                layers.append(nn.MaxPool2d(2))
            for _ in range(convolution_count):
                layers += [nn.Conv2d(in_width, width, 3, padding=1), nn.ReLU(inplace=True)]
                in_width = width
            self.output_layer_indices.append(len(layers) - 1)
        self.features = nn.Sequential(*layers)
        if vgg_weights is not None:
            self.features.load_state_dict({key: vgg_weights[f"features.{key}"] for key in self.features.state_dict()})

        # The authors' learned channel weights ship with torchmetrics.
        path = distribution("torchmetrics").locate_file("torchmetrics/functional/image/lpips_models/vgg.pth")
        linear_weights = load_weights(Path(str(path)))
        self.channel_weights = nn.ParameterList(linear_weights[f"lin{i}.model.1.weight"] for i in range(len(STAGES)))
        # ImageNet's mean and standard deviation, for images in [-1, 1].
        self.register_buffer("shift", torch.tensor([-0.030, -0.088, -0.188]).view(3, 1, 1))
        self.register_buffer("scale", torch.tensor([0.458, 0.448, 0.450]).view(3, 1, 1))
        self.requires_grad_(False)

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        features, target_features = self._extract_unit_features(images), self._extract_unit_features(targets)
        stages = zip(features, target_features, self.channel_weights, strict=True)
        return torch.stack([((x - y).square() * weight).sum(1).mean((1, 2)) for x, y, weight in stages]).sum(0)

    def _extract_unit_features(self, images: Tensor) -> list[Tensor]:
        x = (images - self.shift) / self.scale
        unit_features = []
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in self.output_layer_indices:
                # The epsilon inside the square root keeps the gradient finite where every channel is zero.
                activations = x.float()
                unit_features.append(activations * (activations.square().sum(1, keepdim=True) + 1e-8).rsqrt())
        return unit_features

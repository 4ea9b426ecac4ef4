"""The PatchGAN discriminator (Isola et al., 2017), in VQGAN's configuration."""

from torch import nn

MIN_IMAGE_SIZE = 24  # pixels per side; a smaller image has no logits


class PatchDiscriminator(nn.Sequential):
    """Map images [B, 3, H, W] to one logit for each overlapping patch, [B, 1, H / 8 - 2, W / 8 - 2]."""

    def __init__(self, width: int = 64) -> None:
        layers: list[nn.Module] = [nn.Conv2d(3, width, 4, stride=2, padding=1), nn.LeakyReLU(0.2, inplace=True)]
        for stride in (2, 2, 1):
            # The network runs only in training, so running statistics are unused. Without them a non-finite batch
            # changes no state, and DistributedDataParallel has no buffer to overwrite between two passes.
            norm = nn.BatchNorm2d(2 * width, track_running_stats=False)
            nn.init.normal_(norm.weight, 1.0, 0.02)
            conv = nn.Conv2d(width, 2 * width, 4, stride=stride, padding=1, bias=False)
            layers += [conv, norm, nn.LeakyReLU(0.2, inplace=True)]
            width *= 2
        super().__init__(*layers, nn.Conv2d(width, 1, 4, padding=1))
        for layer in self:
            if isinstance(layer, nn.Conv2d):
                nn.init.normal_(layer.weight, 0.0, 0.02)

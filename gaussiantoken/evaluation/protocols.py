"""Evaluation protocols: the settings that determine which published results a metric is comparable with."""

from typing import Any, NamedTuple

from gaussiantoken.errors import InputError
from gaussiantoken.images.crops import EVALUATION_CROPS
from gaussiantoken.images.image_io import DecodeOptions


class Protocol(NamedTuple):
    name: str
    comparable_with: str
    crop: str
    decode_options: DecodeOptions
    compact: bool  # whether geometry is rounded to 16 bits before decoding
    round_pixels: bool  # if False, PSNR and SSIM get truncated pixels, and feature extractors get floats
    psnr_group_size: int  # consecutive images whose squared errors are pooled into one PSNR
    ssim_window: str
    inception_resize: str

    def to_json(self) -> dict[str, Any]:
        """Return the fields that an evaluation's JSON records."""
        return {
            "name": self.name,
            "comparable_with": self.comparable_with,
            "crop": self.crop,
            "exif_orientation": self.decode_options.exif_orientation,
            "color_profile": self.decode_options.color_profile,
            "pixels": "rounded" if self.round_pixels else "truncated",
            "psnr_group_size": self.psnr_group_size,
            "ssim_window": self.ssim_window,
            "inception_resize": self.inception_resize,
        }


DEFAULT_PROTOCOL = Protocol(
    name="default",
    comparable_with="rFID and PSNR of papers that use ADM's crop, such as LlamaGen (arXiv 2406.06525)",
    crop="adm",
    decode_options=DecodeOptions(exif_orientation=True, color_profile=False),
    compact=True,
    round_pixels=True,
    psnr_group_size=1,
    ssim_window="gaussian",
    inception_resize="tensorflow",
)
AUTHORS_PROTOCOL = Protocol(
    name="authors",
    comparable_with="rFID, PSNR and SSIM of GaussianToken (arXiv 2501.15619)",
    crop="authors",
    decode_options=DecodeOptions(exif_orientation=False, color_profile=False),
    compact=False,
    round_pixels=False,
    psnr_group_size=64,
    ssim_window="uniform",
    inception_resize="pytorch-fid",
)
PROTOCOLS = {protocol.name: protocol for protocol in (DEFAULT_PROTOCOL, AUTHORS_PROTOCOL)}


def resolve_protocol(name: str, crop: str | None = None, compact: bool | None = None) -> Protocol:
    """Return the protocol `name`. Only the default protocol accepts an override of `crop` or `compact`."""
    if name not in PROTOCOLS:
        raise InputError(f"unknown protocol {name!r}: choose from {', '.join(PROTOCOLS)}")
    if crop is not None and crop not in EVALUATION_CROPS:
        raise InputError(f"unknown crop {crop!r}: choose from {', '.join(EVALUATION_CROPS)}")
    protocol = PROTOCOLS[name]
    resolved = protocol._replace(crop=crop or protocol.crop, compact=protocol.compact if compact is None else compact)
    if resolved != protocol and protocol is not DEFAULT_PROTOCOL:
        option = f"--crop {crop}" if resolved.crop != protocol.crop else "--geometry-bits 16"
        raise InputError(f"--protocol {name} fixes the crop and float32 geometry, so {option} cannot apply")
    if resolved.crop != protocol.crop:
        return resolved._replace(comparable_with="no paper; --protocol authors compares with GaussianToken")
    return resolved

"""The interface of heads."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from gaussiantoken.config.schema import ModelConfig
from gaussiantoken.config.section import Section
from gaussiantoken.errors import InputError
from gaussiantoken.models.output import TokenizerOutput
from gaussiantoken.models.quantizers.base import Assignments
from gaussiantoken.models.rate_control import bisect_counts, compute_decoded_psnr
from gaussiantoken.ops.splat import splat
from gaussiantoken.tokens.geometry import Geometry
from gaussiantoken.tokens.layouts.base import TokenLayout
from gaussiantoken.utils.precision import default_to_float32, disable_autocast
from gaussiantoken.utils.validation import MAX_PADDED_PIXELS, get_image_size


class HeadOutput(NamedTuple):
    """Unquantized tokens.

    Attributes:
        features: [B, K, D].
        geometry: In cells of the feature map. None if the head has no geometry.
        counts: int64 [B] from a variable-count head, else None. Tokens past an image's count are padding, which must
            be finite, and which reaches neither the decoder nor the codebooks.
        losses: Unweighted scalar losses by name.
        indices: int64 [B, K], if the head has chosen the codes itself. Only `encode` reads them.
        shape_indices: int64 [B, K], likewise for the rows of `get_shape_codes`.
    """

    features: Tensor
    geometry: Geometry | None = None
    counts: Tensor | None = None
    losses: Mapping[str, Tensor] | None = None
    indices: Tensor | None = None
    shape_indices: Tensor | None = None


class Stages(NamedTuple):
    """The other stages of the tokenizer, for a head that needs more than one encoder pass.

    Attributes:
        pad_images: Pads images [B, 3, H, W] to multiples of the head's `padding_unit`.
        run_encoder: Pads images and returns the encoder's map [B, in_width, h, w].
        render_tokens: Quantizes, splats and decodes a `HeadOutput` to images of size (H, W), differentiably.
        run_decoder: Decodes a feature map [B, D, h, w] to images of size (H, W).
        get_codes: Returns the quantizer's codes, [R, N, D].
    """

    pad_images: Callable[[Tensor], Tensor]
    run_encoder: Callable[[Tensor], Tensor]
    render_tokens: Callable[[HeadOutput, tuple[int, int]], TokenizerOutput]
    run_decoder: Callable[[Tensor, tuple[int, int]], Tensor]
    get_codes: Callable[[], Tensor]


class Head(nn.Module):
    """Turns the encoder's map into tokens. A subclass implements `forward` and `get_layout`.

    Args:
        config: The model's config. It is kept as `self.config`, and its `head_options` as `self.options`.

    Attributes:
        settings: The keys of `model` that the head reads, apart from the trunk's and `feature_dim`.
        options_class: A pydantic model that validates `model.head_options`.
        default_loss_weights: Weights of the losses in `HeadOutput.losses`, which `loss.extra` can override.
        weight_matrix_count: The head's size in square matrices of `head_width`, for the limit on the weight count.
        has_geometry: If false, a token is an index alone, and the head overrides `render`.
        has_fixed_shapes: If true, geometry is discrete, with the shapes of `get_shape_codes` instead of learned ones.
        has_variable_count: If true, `encode` takes a budget or a PSNR target, and `HeadOutput.counts` is set.
        needs_gradients_to_encode: If true, the head runs outside inference mode, and training does not compile.
        encodes_through_decoder: If true, `train.decoder_only` is rejected, because it would change the tokens.
        in_width: Channels of the encoder's map. The default is `model.head_width`.
        padding_unit: Images are padded to multiples of this many pixels. The default is one encoder cell.
    """

    settings: ClassVar[tuple[str, ...]] = ("head_width", "map_scale")
    options_class: ClassVar[type[BaseModel]] = Section
    default_loss_weights: ClassVar[Mapping[str, float]] = {}
    weight_matrix_count: ClassVar[int] = 0
    has_geometry: ClassVar[bool] = True
    has_fixed_shapes: ClassVar[bool] = False
    has_variable_count: ClassVar[bool] = False
    needs_gradients_to_encode: ClassVar[bool] = False
    encodes_through_decoder: ClassVar[bool] = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.in_width, self.padding_unit = config, config.head_width, config.encoder_stride
        self.options: Any = self.options_class.model_validate(config.head_options)

    @classmethod
    def validate_config(cls, config: ModelConfig) -> None:
        """Raise `ValueError` if the head cannot be built from `config`."""

    def forward(self, encoded: Tensor, counts: Tensor | None = None) -> HeadOutput:
        """Compute the tokens of a batch. Autocast is disabled.

        Args:
            encoded: The encoder's map, [B, in_width, h, w], in the encoder's dtype.
            counts: For a variable-count head, the requested counts, int64 [B]. None asks for the largest count; in
                training mode the head may sample counts instead.

        Returns:
            The unquantized tokens.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement forward")

    def get_layout(self, map_size: tuple[int, int]) -> TokenLayout:
        """Return the layout of the tokens on a feature map of `map_size` (h, w) cells."""
        raise NotImplementedError(f"{type(self).__name__} must implement get_layout")

    def get_shape_codes(self) -> Tensor:
        """Return the shapes [S, 5] of a head with `has_fixed_shapes`, normalized by its layout."""
        raise NotImplementedError(f"{type(self).__name__} must implement get_shape_codes")

    def get_shape_usage(self) -> Tensor:
        """Return how often training chose each shape with each code, [S, N], if the layout is a set."""
        raise NotImplementedError(f"{type(self).__name__} must implement get_shape_usage")

    def get_map_size(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Return (h, w) of the feature map of an image of `image_size` (H, W), after padding."""
        height, width = (-(-side // self.padding_unit) * self.padding_unit for side in image_size)
        if height * width > MAX_PADDED_PIXELS:
            raise InputError(
                f"{image_size[1]} x {image_size[0]} pixels, padded to multiples of {self.padding_unit}, exceeds the "
                f"limit of {MAX_PADDED_PIXELS:,} in one image"
            )
        return height // self.config.map_stride, width // self.config.map_stride

    def render(self, features: Tensor, geometry: Geometry | None, map_size: tuple[int, int]) -> Tensor:
        """Splat quantized `features` [B, K, D] with their `geometry` to the decoder's input, [B, D, *map_size]."""
        assert geometry is not None
        return splat(geometry.means, geometry.scales, geometry.rotations, features, map_size)

    def encode(self, stages: Stages, images: Tensor, counts: Tensor | None) -> HeadOutput:
        """Compute the tokens of `images`. The default calls `stages.run_encoder`, then `forward` with `counts`."""
        encoded = stages.run_encoder(images)
        with disable_autocast(encoded.device), default_to_float32():  # bf16 means are only exact to a tenth of a cell
            output = self(encoded, counts)
        return output._replace(features=output.features.float())

    def reconstruct(self, stages: Stages, images: Tensor, budget: int | None) -> TokenizerOutput:
        """Run a differentiable pass over `images`, as in training. `budget` is a count for all of them, or None.

        The default passes the result of `encode` to `stages.render_tokens`.
        """
        counts = None if budget is None else torch.full((len(images),), budget, device=images.device)
        return stages.render_tokens(self.encode(stages, images, counts), get_image_size(images))

    def encode_to_psnr(self, stages: Stages, images: Tensor, psnr: float) -> tuple[HeadOutput, Tensor]:
        """Return the fewest tokens that reach `psnr`, and a mask [B] of the `images` that cannot.

        The default bisects the count, and runs all `stages` for each attempt.
        """
        size = get_image_size(images)
        count_range = self.get_layout(self.get_map_size(size)).count_range

        def reaches_target(counts: Tensor) -> Tensor:
            output = stages.render_tokens(self.encode(stages, images, counts), size)
            return compute_decoded_psnr(output.reconstruction, images) >= psnr

        high = torch.full((len(images),), count_range[-1], device=images.device)
        counts, below_target = bisect_counts(reaches_target, high - len(count_range), high)
        return self.encode(stages, images, counts), below_target

    def encode_anchors(self, stages: Stages, images: Tensor) -> Iterator[tuple[HeadOutput, Tensor]]:
        """Yield the nested token sets of an `Atlas`, each with its Gaussians' insertion order [B, K]."""
        raise InputError(f"an atlas needs an elastic model, such as small-elastic, not the {self.config.head} head")

    def update_state(self, assignments: Assignments, accept: Tensor) -> None:
        """Learn from this rank's `assignments` without gradients, if `accept` is true. It follows each step."""

    def anneal(self, progress: float) -> None:
        """Update what depends on the completed fraction of training, `progress`. It is called before each step."""

    def adapt_max_scale(self, mean_scale: Tensor, accept: Tensor) -> None:
        """Replace `anneal` under `train.schedule=authors`: update from a step's mean scale, if `accept` is true."""

"""The tokenizer: encode, quantize, splat, decode."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gaussiantoken.config.loader import load_config
from gaussiantoken.config.schema import ModelConfig
from gaussiantoken.errors import InputError, QualityWarning
from gaussiantoken.models import hub
from gaussiantoken.models.gradients import copy_inference_tensor, track_input_gradients
from gaussiantoken.models.heads.base import Head, HeadOutput, Stages
from gaussiantoken.models.model_card import make_card
from gaussiantoken.models.output import TokenizerOutput
from gaussiantoken.models.quantizers.base import Assignments, Quantizer
from gaussiantoken.models.sources import load_stored_model
from gaussiantoken.models.storage import StoredModel, load_weights, write_model
from gaussiantoken.models.tiled_inference import run_trunk
from gaussiantoken.models.token_converter import TokenConverter, make_token_hasher
from gaussiantoken.tokens.atlas import Atlas
from gaussiantoken.tokens.batch import Tokens, make_valid_mask
from gaussiantoken.tokens.geometry import Geometry
from gaussiantoken.utils.compat import register_diffusers_component
from gaussiantoken.utils.pixels import to_float
from gaussiantoken.utils.precision import default_to_float32, disable_autocast, disable_tf32, exit_inference_mode
from gaussiantoken.utils.validation import (
    MAX_ENCODE_MAGNITUDE,
    MAX_FORWARD_MAGNITUDE,
    AllocationLimit,
    check_budget,
    check_images,
    check_psnr,
    get_image_size,
    parse_device,
    resolve_weight_dtype,
)
from vqgan_trunk.dct import BlockDCT
from vqgan_trunk.decoder import Decoder
from vqgan_trunk.encoder import Encoder

if TYPE_CHECKING:
    from PIL.Image import Image


class GaussianTokenizer(nn.Module):
    """Converts images to tokens and back. Create one with `from_pretrained` or `from_config`.

    Args:
        config: The `model` section of a config.

    Attributes:
        config: The architecture.
        provenance: The training history of the weights, which is saved with them.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.provenance: dict[str, Any] = {}
        groups, widths = config.norm_groups if config.norm == "group" else None, config.widths
        with default_to_float32():  # loading into 16-bit buffers would round the codebooks and change `token_id`
            head = config.head_class(config)
            self.encoder: nn.Module = (
                Encoder(widths, config.blocks, head.in_width, config.patch, groups, config.dct_shortcut)
                if config.learned_encoder
                else BlockDCT(config.encoder_stride, head.in_width)
            )
            self.head: Head = head
            self.quantizer: Quantizer = config.quantizer_class(config)
            self.decoder = Decoder(
                widths, config.blocks, config.feature_dim, config.patch, config.map_scale, groups, config.dct_shortcut
            )
        self.to(memory_format=torch.channels_last)
        self._hasher = make_token_hasher(config, self.quantizer.codebook_size)

    # Pillow images. Inference on tensors does not import Pillow.

    def preprocess(self, images: "Image | Sequence[Image]", size: int | None = None) -> Tensor:
        """Convert PIL images to the input of `encode`, with the same pixels as the commands read from their files.

        EXIF orientation and color profiles are applied, 16 bits are scaled to 8, and transparency becomes white.

        Args:
            images: One image, or a list of them.
            size: The side of the evaluation crop: the short side is resized to it, and the center is cropped. None
                keeps the size, which must then be the same for all images.

        Returns:
            float32 [B, 3, H, W] in [-1, 1], on the model's device.

        Raises:
            InputError: If an image has another type or size or cannot be read, or `size` is invalid.
        """
        from gaussiantoken.images.processing import convert_to_pixels

        return to_float(convert_to_pixels(images, size)).contiguous().to(self.device)

    def postprocess(self, images: Tensor) -> "list[Image]":
        """Convert the result of `decode` to PIL images.

        Args:
            images: Floats [B, 3, H, W] on any device. They are clamped to [-1, 1] and rounded to 8 bits.

        Returns:
            B images in RGB mode.

        Raises:
            InputError: If `images` has another type, shape or range.
        """
        from gaussiantoken.images.processing import convert_to_pillow

        return convert_to_pillow(images)

    # Encode, quantize, splat, decode

    def encode(
        self, images: Tensor, budget: int | Sequence[int] | Tensor | None = None, psnr: float | None = None
    ) -> Tokens:
        """Tokenize images, without gradients. A variable-count model uses its largest count by default.

        Args:
            images: Floats [B, 3, H, W] in [-1, 1], of any size.
            budget: For a variable-count model, the number of Gaussians, for all images or for each.
            psnr: For a variable-count model, a target in dB. A bisection finds each image's smallest count that
                reaches it, or else the largest count and a `QualityWarning`.

        Returns:
            The tokens, on the model's device.

        Raises:
            InputError: If `images` has another type, shape or range, or `budget` or `psnr` is invalid for this model.
        """
        check_images(images, MAX_ENCODE_MAGNITUDE, allow_nan=False)
        size, counts = get_image_size(images), None
        if budget is not None and psnr is not None:
            raise InputError("pass either a budget or a PSNR target, not both")
        if budget is not None:
            counts = check_budget(budget, self.budget_range(size), size, len(images)).to(self.device)
        if psnr is not None:
            max_count, psnr = self.budget_range(size)[-1], check_psnr(psnr)
        with self._enter_encoding_mode():
            if psnr is None:
                return self.converter.quantize_output(
                    self.head.encode(self._stages, images.to(self.device), counts), size
                )
            output, below_target = self.head.encode_to_psnr(self._stages, images.to(self.device), psnr)
            if missed_indices := below_target.nonzero()[:, 0].tolist():
                subject = (
                    f"{len(missed_indices)} of {len(images)} images (first index {missed_indices[0]})"
                    if len(images) > 1
                    else "the image"
                )
                message = f"{subject} cannot reach {psnr:g} dB, even with the maximum budget of {max_count}"
                warnings.warn(message, QualityWarning, stacklevel=2)
            return self.converter.quantize_output(output, size)

    def encode_atlas(self, images: Tensor) -> Atlas:
        """Tokenize images for every budget of an elastic model at once.

        Args:
            images: Floats [B, 3, H, W] in [-1, 1], with B of at least 1.

        Returns:
            An atlas on the model's device.

        Raises:
            InputError: If `images` is invalid, or the model has another head, or a quantizer other than VQ.
        """
        check_images(images, MAX_ENCODE_MAGNITUDE, allow_nan=False)
        if not len(images):
            raise InputError("an atlas needs at least one image")
        with self._enter_encoding_mode():
            anchors, size = self.head.encode_anchors(self._stages, images.to(self.device)), get_image_size(images)
            if not self.quantizer.is_idempotent:
                raise InputError(f"an atlas needs an idempotent quantizer, not model.quantizer={self.config.quantizer}")
            pairs = [(self.converter.quantize_output(output, size), order) for output, order in anchors]
        with disable_autocast(self.device):
            return Atlas.from_token_sets([tokens for tokens, _ in pairs], pairs[-1][1], self.config.map_scale)

    def feature_map(self, tokens: Tokens) -> Tensor:
        """Look up and splat tokens.

        Args:
            tokens: Tokens of this model, on any device.

        Returns:
            The decoder's input, [B, D, h, w].

        Raises:
            InputError: If the tokens are invalid or belong to another model.
        """
        features, geometry, weights = self.converter.lookup_gaussians(tokens)
        return self._splat_features(features, geometry, weights, tokens.map_size)

    def decode(self, tokens: Tokens) -> Tensor:
        """Reconstruct images from tokens.

        The result requires gradients if and only if the geometry or the gates do. The model's parameters get none.

        Args:
            tokens: Tokens of this model, on any device.

        Returns:
            float32 [B, 3, H, W] in [-1, 1], on the model's device.

        Raises:
            InputError: If the tokens are invalid or belong to another model.
        """
        features, geometry, weights = self.converter.lookup_gaussians(tokens)
        return self._decode_gaussians(features.detach(), geometry, weights, tokens.size)

    def decode_latents(self, latents: Tensor, quantize: bool = False, size: tuple[int, int] | None = None) -> Tensor:
        """Reconstruct images from continuous vectors like those of `to_latents`.

        The result requires gradients if and only if `latents` does. The model's parameters get none.

        Args:
            latents: Any finite floats [B, K, 5 + D], on any device.
            quantize: Whether to decode the tokens of `from_latents`, with straight-through gradients.
            size: (H, W) of the images. The default is the training size.

        Returns:
            float32 [B, 3, H, W] in [-1, 1], on the model's device.

        Raises:
            InputError: If the model has no latents, or `latents` does not fit `size` or is not finite.
        """
        features, geometry = self.converter.to_gaussians(latents, size, quantize)
        return self._decode_gaussians(features, geometry, None, self.converter.resolve_size(size))

    def forward(self, images: Tensor, budget: int | None = None) -> TokenizerOutput:
        """Reconstruct images differentiably.

        The codebooks learn from them only while the encoder does: in training mode, with gradients enabled, and with
        a parameter of the encoder or head that requires them. If those have no parameters, the decoder's decide.
        `tokenizer.quantizer.eval()` always freezes the codebooks.

        Args:
            images: Floats [B, 3, H, W] in [-1, 1].
            budget: For a variable-count model, the number of Gaussians. By default it is random in training mode.

        Returns:
            The reconstruction, the auxiliary losses and the tokens.

        Raises:
            InputError: If `images` or `budget` is invalid.
        """
        check_images(images, MAX_FORWARD_MAGNITUDE, allow_nan=True)
        output = self.reconstruct(images, budget)
        if self._is_encoder_training() and len(images):
            accept = output.reconstruction.isfinite().all()
            self.quantizer.update_state(output.assignments, accept)
            self.head.update_state(output.assignments, accept)
        return output

    def reconstruct(self, images: Tensor, budget: int | None = None) -> TokenizerOutput:
        """`forward` without validation of the images, host synchronization or a codebook update."""
        budget = None if budget is None else self.converter.resolve_budget(get_image_size(images), budget)
        with self._enable_head_gradients():
            return self.head.reconstruct(self._stages, images.to(self.device), budget)

    @property
    def _stages(self) -> Stages:
        return Stages(
            self._pad_images, self._run_encoder, self._render_tokens, self._run_decoder, self.quantizer.get_codes
        )

    def _pad_images(self, images: Tensor) -> Tensor:
        height, width = size = get_image_size(images)
        padded_height, padded_width = (side * self.config.map_stride for side in self.head.get_map_size(size))
        images = images.to(next(self.encoder.parameters(), images).dtype)
        if (padded_height, padded_width) == size:
            return images
        return F.pad(images, (0, padded_width - width, 0, padded_height - height), mode="replicate")

    def _run_encoder(self, images: Tensor) -> Tensor:
        return run_trunk(self.encoder, self._pad_images(images), self.config, self.config.encoder_stride, 1)

    def _render_tokens(self, output: HeadOutput, size: tuple[int, int]) -> TokenizerOutput:
        """Quantize, splat and decode, with gradients."""
        map_size, geometry, shapes, shape_indices = self.head.get_map_size(size), output.geometry, None, None
        mask = None if output.counts is None else make_valid_mask(output.counts, output.features.shape[1])
        with disable_autocast(self.device):
            if geometry is not None:
                normalizer = self.head.get_layout(map_size).get_shape_normalizer(self.device, geometry.means)
                shapes = normalizer.to_shapes(geometry)
            features, indices, losses = self.quantizer(output.features, mask)
            if shapes is not None and self.quantizer.shapes is not None:
                quantized_shapes, shape_indices, shape_losses = self.quantizer.quantize_shapes(shapes, mask)
                geometry, losses = normalizer.to_geometry(quantized_shapes), {**(losses or {}), **(shape_losses or {})}
        reconstruction = self._run_decoder(self._splat_features(features, geometry, mask, map_size), size)
        shapes = None if shapes is None else shapes.detach()
        assignments = Assignments(output.features.detach(), indices, shapes, shape_indices, mask)
        losses = {**(losses or {}), **(output.losses or {})}
        return TokenizerOutput(reconstruction, losses, geometry, assignments, output.counts, features)

    def _splat_features(
        self, features: Tensor, geometry: Geometry | None, weights: Tensor | None, map_size: tuple[int, int]
    ) -> Tensor:
        return self.head.render(features if weights is None else features * weights[..., None], geometry, map_size)

    def _decode_gaussians(
        self, features: Tensor, geometry: Geometry | None, weights: Tensor | None, size: tuple[int, int]
    ) -> Tensor:
        geometry = geometry and Geometry(*map(copy_inference_tensor, geometry))
        weights = None if weights is None else copy_inference_tensor(weights)
        with track_input_gradients([features, *(geometry or ()), weights]):
            feature_map = self._splat_features(features, geometry, weights, self.head.get_map_size(size))
            return self._run_decoder(feature_map, size).clamp(-1, 1).contiguous()

    def _run_decoder(self, feature_map: Tensor, size: tuple[int, int]) -> Tensor:
        feature_map = feature_map.to(self.dtype)
        images = run_trunk(self.decoder, feature_map, self.config, self.config.map_scale, self.config.encoder_stride)
        return images[..., : size[0], : size[1]].float()

    # Tokens for generative models

    def make_tokens(
        self,
        indices: Tensor,
        means: Tensor | None = None,
        scales: Tensor | None = None,
        rotations: Tensor | None = None,
        size: tuple[int, int] | None = None,
        counts: Tensor | None = None,
        gates: Tensor | None = None,
    ) -> Tokens:
        """Build validated tokens from a generator's output.

        Args:
            indices: Integers [B, K]. A grid model takes no other tensor.
            means: Floats [B, K, 2], (x, y) in cells of the feature map.
            scales: Floats [B, K, 2], in cells.
            rotations: Floats [B, K], in radians.
            size: (H, W) of the images. The default is the training size.
            counts: Integers [B], for a variable-count model, if some of the K are padding.
            gates: Floats [B, K], for a variable-count model.

        Returns:
            The tokens. A discrete model quantizes their geometry. Where the head depends on the order of `encode`,
            permuted Gaussians are sorted back into it.

        Raises:
            InputError: If a tensor has another type, shape or range, or the Gaussians do not fit `size`.
        """
        return self.converter.make_tokens(indices, (means, scales, rotations), size, counts, gates)

    def to_ids(self, tokens: Tokens) -> Tensor:
        """Flatten a discrete model's tokens to one sequence per image.

        Args:
            tokens: Tokens of this model, without padding or gates.

        Returns:
            int64 [B, L]: for each Gaussian its feature and then its shape, or for each cell its residual codes.

        Raises:
            InputError: If geometry is continuous, or the tokens are invalid.
        """
        return self.converter.to_ids(tokens)

    def from_ids(self, ids: Tensor, size: tuple[int, int] | None = None) -> Tokens:
        """Invert `to_ids`. A variable-count model derives the budget from the length.

        A pursuit model's ids do not reveal the image size, so a wrong `size` is not always detected.

        Args:
            ids: Integers [B, L].
            size: (H, W) of the images. The default is the training size.

        Returns:
            The tokens, on the model's device.

        Raises:
            InputError: If L does not fit `size`, or an id is outside `allowed_ids` of its position.
        """
        return self.converter.from_ids(ids, size)

    def allowed_ids(self, position: int | Tensor, size: tuple[int, int] | None = None) -> Tensor:
        """Return the mask under which a generator samples.

        Args:
            position: An index into the sequence, or an integer tensor of them.
            size: (H, W) of the images, on which a pursuit model's vocabulary depends. The default is the training size.

        Returns:
            bool [get_vocab_size(size)] for each position.

        Raises:
            InputError: If geometry is continuous, or a position is negative or not an integer.
        """
        if not isinstance(position, Tensor) and np.asarray(position).dtype.kind not in "iu":
            raise InputError(f"position must be a non-negative integer, got {position!r:.80}")
        return self.converter.get_vocabulary(size).make_id_mask(torch.as_tensor(position, device=self.device))

    def get_vocab_size(self, size: tuple[int, int] | None = None) -> int:
        """Return the number of distinct ids. Only a pursuit model's depends on the image size.

        Args:
            size: (H, W) of the images. The default is the training size.

        Raises:
            InputError: If geometry is continuous, or `size` is invalid.
        """
        return self.converter.get_vocabulary(size).size

    def ids_per_image(self, size: tuple[int, int] | None = None, budget: int | None = None) -> int:
        """Return the sequence length L of `to_ids`.

        Args:
            size: (H, W) of the images. The default is the training size.
            budget: For a variable-count model, the number of Gaussians. The default is the largest.

        Raises:
            InputError: If geometry is continuous, or `size` or `budget` is invalid.
        """
        return self.converter.get_token_count(size, budget) * self.converter.get_vocabulary(size).ids_per_token

    def budget_range(self, size: tuple[int, int] | None = None) -> range:
        """Return the numbers of Gaussians that a variable-count model can give an image.

        Args:
            size: (H, W) of the image. The default is the training size.

        Raises:
            InputError: If the model has a fixed count, or `size` is invalid.
        """
        return self.converter.get_budget_range(size)

    def to_latents(self, tokens: Tokens) -> Tensor:
        """Convert tokens to continuous vectors, as for a diffusion model.

        Args:
            tokens: Tokens of this model.

        Returns:
            float32 [B, K, 5 + D]: each Gaussian's shape and code, normalized by their statistics in training.

        Raises:
            InputError: If the model is a grid or has a variable count, or the tokens are invalid.
        """
        return self.converter.to_latents(tokens)

    def from_latents(self, latents: Tensor, size: tuple[int, int] | None = None) -> Tokens:
        """Invert `to_latents`. Features map to the nearest code, and so does discrete geometry.

        Args:
            latents: Any finite floats [B, K, 5 + D].
            size: (H, W) of the images. The default is the training size.

        Returns:
            The tokens, on the model's device.

        Raises:
            InputError: If the model has no latents, or `latents` does not fit `size` or is not finite.
        """
        return self.converter.from_latents(latents, size)

    # Properties

    @property
    def converter(self) -> TokenConverter:
        return TokenConverter(self.config, self.head, self.quantizer, self._hasher)

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.quantizer.shape_moments.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the networks' weights. The codebooks are always float32."""
        return self.decoder.conv_in.weight.dtype

    @property
    def token_id(self) -> str:
        """A hash of what tokens mean: the head, the map's stride and the codes. Tuning the decoder leaves it equal."""
        return self.converter.get_token_id()

    @property
    def codebook(self) -> Tensor:
        """The feature codes, [N, D], or [R, N, D] for a grid with R residual codes per cell."""
        return self.converter.get_codes().squeeze(0)

    @property
    def shape_codebook(self) -> Tensor | None:
        """The shape codes, [S, 5], or None if geometry is continuous or absent."""
        return self.converter.shape_codes

    @property
    def is_discrete(self) -> bool:
        """Whether a token consists of indices alone, so that `to_ids` applies."""
        return self.config.is_discrete

    @property
    def vocab_size(self) -> int:
        """The number of distinct ids of a discrete model, at the training size."""
        return self.get_vocab_size()

    # Loading and saving

    @classmethod
    def from_config(cls, source: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Self:
        """Build an untrained model, in training mode.

        Args:
            source: The name of a preset, or the path of a YAML file.
            overrides: Strings such as "model.feature_dim=4".

        Raises:
            FileNotFoundError: If `source` is neither a preset nor a file.
            InputError: If a setting is invalid.
        """
        with exit_inference_mode():
            return cls(load_config(source, overrides).model)

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        revision: str | None = None,
        *,
        subfolder: str | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        torch_dtype: torch.dtype | None = None,
    ) -> Self:
        """Load a trained model, in eval mode.

        Args:
            source: A bundled name, a model or run directory, or a Hub id. A checkpoint of the paper's authors, or a
                directory or repository that holds one with its config.yaml, is converted in memory.
            revision: A branch, tag or commit of a Hub repository.
            subfolder: The model's directory within `source`.
            dtype: The dtype of the networks, by default float32. The codebooks and `token_id` do not depend on it.
            device: The device of the model, by default torch's default device.
            torch_dtype: An alias of `dtype`, which diffusers passes to the components of a pipeline.

        Raises:
            FileNotFoundError: If `source` names no model.
            InputError: If the model is damaged, has a newer format, or uses an unregistered head or quantizer, or
                `dtype` or `device` is invalid.
        """
        dtype, device = resolve_weight_dtype(dtype, torch_dtype), None if device is None else parse_device(device)
        return cls.from_stored(load_stored_model(source, revision, subfolder), source).to(device, dtype)

    @classmethod
    def from_stored(cls, stored: StoredModel, source: object) -> Self:
        """Build the model that `stored` describes, in eval mode. Error messages name `source`."""
        weight_count = sum(tensor.numel() for tensor in stored.weights.values())
        message = f"the {weight_count:,} weights of {source} do not match its config, which needs over twice as many"
        # The margin lets `load_weights` name the tensors of a small mismatch.
        limit = AllocationLimit(2 * weight_count + (1 << 22), message)
        with torch.random.fork_rng(devices=[]), exit_inference_mode(), limit:  # the caller's RNG state is unchanged
            tokenizer = cls(stored.config)
        load_weights(tokenizer, stored.weights, source)
        tokenizer.provenance = stored.provenance
        return tokenizer.eval()

    def save_pretrained(self, directory: str | os.PathLike[str]) -> None:
        """Write config.json, model.safetensors and a model card, and replace an earlier model as a unit.

        Args:
            directory: The model directory. It is created if necessary.

        Raises:
            InputError: If that would overwrite a file that this library did not write.
        """
        card = make_card(self.config, self.provenance, self.converter.get_layout(None).count_range)
        write_model(directory, StoredModel(self.config, self.state_dict(), self.provenance), card)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        revision: str | None = None,
        private: bool = True,
        token: str | None = None,
        commit_message: str = "Upload a gaussiantoken model",
    ) -> str:
        """Upload what `save_pretrained` writes to the Hugging Face Hub, as one commit.

        Args:
            repo_id: "owner/name". The repository is created if necessary.
            revision: A branch, which is created if necessary.
            private: Whether a new repository is private.
            token: An access token. The default is that of the Hub's client.
            commit_message: The message of the commit.

        Returns:
            The commit's hash, which `from_pretrained` accepts as `revision`.

        Raises:
            InputError: If the repository holds a model of another library.
        """
        return hub.upload_model(self.save_pretrained, repo_id, revision, private, token, commit_message)

    # Modes

    def _is_encoder_training(self) -> bool:
        if not (self.training and self.quantizer.training and torch.is_grad_enabled()):
            return False
        parameters = [*self.encoder.parameters(), *self.head.parameters()] or self.decoder.parameters()
        return any(parameter.requires_grad for parameter in parameters) and not torch.is_inference_mode_enabled()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with exit_inference_mode():
            return super()._apply(fn, recurse)

    def _enable_head_gradients(self) -> AbstractContextManager[None]:
        return exit_inference_mode() if self.head.needs_gradients_to_encode else nullcontext()

    @contextmanager
    def _enter_encoding_mode(self) -> Iterator[None]:
        """Disable dropout, exploration noise and TF32, which would change the tokens."""
        parts = [part for part in (self.head, self.quantizer) if part.training]
        training_modules = [module for part in parts for module in part.modules() if module.training]
        try:
            for module in training_modules:
                module.training = False
            with self._enable_head_gradients(), torch.no_grad(), disable_tf32():
                yield
        finally:
            for module in training_modules:
                module.training = True


register_diffusers_component("GaussianTokenizer")

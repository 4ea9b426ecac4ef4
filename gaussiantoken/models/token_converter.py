"""Validate tokens against a model, and convert them to and from ids and latents. Nothing here runs the trunk."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaussiantoken.config.schema import ModelConfig
from gaussiantoken.errors import InputError
from gaussiantoken.models.heads.base import Head, HeadOutput
from gaussiantoken.models.quantizers.base import Quantizer, apply_straight_through
from gaussiantoken.tokens.batch import UNORDERED_MESSAGE, Tokens
from gaussiantoken.tokens.geometry import GEOMETRY_DIM, Geometry
from gaussiantoken.tokens.identity import DeferredId, TokenHasher
from gaussiantoken.tokens.layouts.base import TokenLayout
from gaussiantoken.tokens.packing import GeometryPacker
from gaussiantoken.tokens.shapes import list_equivalent_forms
from gaussiantoken.tokens.vocabulary import Vocabulary
from gaussiantoken.utils.nearest_codes import find_nearest_codes
from gaussiantoken.utils.precision import disable_autocast, enforce_float32
from gaussiantoken.utils.validation import check_budget, check_latents, check_size, describe_value, is_integer_tensor

Size = tuple[int, int] | None  # (H, W) of an image; None is the training size
SIZE_HINT = "pass size=(H, W) for another image size"


def get_table_indices(tokens: Tokens) -> Tensor:
    if tokens.table_indices is None:
        raise InputError("these tokens have continuous geometry, so no ids: `make_tokens` quantizes it")
    return tokens.table_indices


def make_token_hasher(config: ModelConfig, codebook_size: int) -> TokenHasher:
    shape = [config.codes_per_cell] * (config.codes_per_cell > 1) + [codebook_size, config.feature_dim]
    description = f"{config.head} {config.map_stride} {shape}"
    if config.head_options or config.quantizer != "vq":
        description += json.dumps([config.head_options, config.quantizer, config.quantizer_options], sort_keys=True)
    return TokenHasher(description)


class TokenConverter(NamedTuple):
    """Inside a compiled or exported graph, it validates types and shapes but no values."""

    config: ModelConfig
    head: Head
    quantizer: Quantizer
    hasher: TokenHasher

    @property
    def device(self) -> torch.device:
        return self.quantizer.shape_moments.device

    @property
    def shape_codes(self) -> Tensor | None:
        if self.head.has_fixed_shapes:
            return self.head.get_shape_codes()
        return None if self.quantizer.shapes is None else self.quantizer.shapes.codes

    def get_vocabulary(self, size: Size) -> Vocabulary:
        if not self.config.is_discrete:
            raise InputError(
                "this model's geometry is continuous, so its tokens are not ids: use `to_latents`, or a model with "
                "model.shape_codebook_size, such as small-discrete"
            )
        sizes = [self.quantizer.codebook_size] * self.config.codes_per_cell
        if self.shape_codes is not None:
            sizes.append(self.get_layout(size).position_code_count * len(self.shape_codes))
        return Vocabulary(sizes)

    def get_token_id(self) -> str:
        return self.hasher.get_token_id(self.quantizer.list_identity_tensors())

    def get_codes(self) -> Tensor:
        with enforce_float32(self.device):
            return self.quantizer.get_codes()

    def resolve_size(self, size: Size) -> tuple[int, int]:
        if size is None:
            return self.config.image_size, self.config.image_size
        check_size(size)
        return int(size[0]), int(size[1])

    def get_layout(self, size: Size) -> TokenLayout:
        return self.head.get_layout(self.head.get_map_size(self.resolve_size(size)))

    def get_packer(self, size: Size) -> GeometryPacker:
        layout = self.get_layout(size)
        return GeometryPacker(layout.map_size, layout.packing_block_size)

    def get_budget_range(self, size: Size) -> range:
        if not self.head.has_variable_count:
            raise InputError(
                f"this model's {self.config.head} head has a fixed count: a budget, a PSNR target or an atlas needs a "
                "pursuit or elastic model, such as small-elastic"
            )
        return self.get_layout(size).count_range

    def resolve_budget(self, size: Size, budget: int | None) -> int | None:
        """Validate `budget`. None stands for the largest count of a variable-count model, and else stays None."""
        if budget is None:
            return self.get_budget_range(size)[-1] if self.head.has_variable_count else None
        if type(budget) is int and budget in self.get_budget_range(size):  # torch.compile cannot trace `check_budget`
            return budget
        return int(check_budget(budget, self.get_budget_range(size), self.resolve_size(size)))

    def get_token_count(self, size: Size, budget: int | None = None) -> int:
        return self.resolve_budget(size, budget) or self.get_layout(size).count_range[-1]

    def build_tokens(
        self, indices: Tensor, geometry: Geometry | None, size: Size, counts: Tensor | None = None
    ) -> Tokens:
        """Add this model's metadata to the tensors, without validating their values."""
        layout, (means, scales, rotations) = self.get_layout(size), geometry or (None, None, None)
        tokens = Tokens(
            *(indices, means, scales, rotations),
            size=self.resolve_size(size),
            map_size=layout.map_size,
            codebook_size=self.quantizer.codebook_size,
            model_id=self._make_model_id(),
            packing_block_size=layout.packing_block_size,
        )
        if counts is None and self.head.has_variable_count:
            counts = indices.new_full(indices.shape[:1], indices.shape[1])
        counts = counts.to(indices) if counts is not None and is_integer_tensor(counts) else counts
        return tokens if counts is None else replace(tokens, counts=counts)

    def quantize_output(self, output: HeadOutput, size: Size) -> Tokens:
        with enforce_float32(self.device):
            indices = self.quantizer.assign_codes(output.features) if output.indices is None else output.indices
        tokens = self.build_tokens(indices.flatten(1), output.geometry, size, output.counts)
        tokens = replace(tokens, is_ordered=True) if self.get_layout(size).is_set else tokens
        return self._quantize_geometry(tokens if tokens.counts is None else tokens[:].pad_with_last_token())

    def make_tokens(
        self, indices: Tensor, geometry: Any, size: Size, counts: Tensor | None, gates: Tensor | None
    ) -> Tokens:
        indices = indices.long() if is_integer_tensor(indices) else indices
        geometry = Geometry(*(part.float() if isinstance(part, Tensor) else part for part in geometry))
        tokens = replace(self.build_tokens(indices, geometry, size, counts), gates=gates).pad_with_last_token()
        self._check_fields(tokens)
        if self.shape_codes is not None:
            self._check_count(tokens)
        if tokens.means is not None:
            self.get_layout(size).check_extent(tokens.means, tokens.size, is_size_explicit=size is not None)
        may_be_padded = counts is None and tokens.counts is not None
        if may_be_padded and tokens.has_repeated_token(include_first=not self.get_layout(size).is_set):
            raise InputError("an image repeats a Gaussian, as padding does: pass counts=, such as tokens.counts")
        tokens = self._restore_order(tokens)
        self._check_layout(tokens)
        quantized = self._quantize_geometry(tokens, try_equivalent_forms=True)
        if quantized.shape_indices is not None:
            self._check_quantization_error(tokens, quantized)
        return quantized

    def to_ids(self, tokens: Tokens) -> Tensor:
        vocabulary = self.get_vocabulary(tokens.size if isinstance(tokens, Tokens) else None)
        self.check_sequence(tokens)
        if self.get_layout(tokens.size).is_set and not tokens.is_ordered:
            raise InputError(UNORDERED_MESSAGE)
        indices = tokens.indices.unflatten(1, (-1, self.config.codes_per_cell))
        if tokens.geometry is not None:
            indices = torch.cat([indices, get_table_indices(tokens)[..., None]], dim=2)
        return vocabulary.to_ids(indices)

    def from_ids(self, ids: Tensor, size: Size) -> Tokens:
        vocabulary, is_matrix = self.get_vocabulary(size), isinstance(ids, Tensor) and ids.ndim == 2
        if is_matrix and self.get_layout(size).is_set and (ids.shape[1] % vocabulary.ids_per_token or not ids.shape[1]):
            raise InputError(f"the length of ids must be a positive multiple of 2, got {describe_value(ids)}")
        count = self.resolve_count(size, ids.shape[1] // vocabulary.ids_per_token if is_matrix else None)
        indices = vocabulary.to_indices(ids, count * vocabulary.ids_per_token).to(self.device)
        tokens = self.build_tokens(indices[..., : self.config.codes_per_cell].flatten(1), None, size)
        if self.shape_codes is None:
            return tokens
        layout = self.get_layout(size)
        table = layout.make_shape_table(self.shape_codes)
        tokens = replace(tokens, **table.make_token_fields(indices[..., -1].contiguous()), is_ordered=layout.is_set)
        if size is None and tokens.position_codes is not None and not torch.compiler.is_compiling():
            layout.check_position_codes(tokens.position_codes)
        return tokens

    def to_latents(self, tokens: Tokens) -> Tensor:
        self.check_tokens(tokens)
        normalizer, codes = self._get_latent_layout(tokens.size).get_shape_normalizer(self.device), self.get_codes()[0]
        self._check_count(tokens)
        tokens = self._restore_order(tokens.to(self.device))
        assert tokens.geometry is not None
        mean, deviation = self.quantizer.compute_latent_statistics(codes)
        return (torch.cat([normalizer.to_shapes(tokens.geometry), codes[tokens.indices]], dim=-1) - mean) / deviation

    def from_latents(self, latents: Tensor, size: Size) -> Tokens:
        with enforce_float32(self.device):
            features, geometry = self._denormalize_latents(latents, size)
            indices = find_nearest_codes(features, self.get_codes()[0])
            return self._quantize_geometry(self.build_tokens(indices, geometry, size))

    def lookup_gaussians(self, tokens: Tokens) -> tuple[Tensor, Geometry | None, Tensor | None]:
        """Validate `tokens`, and return their features [B, K, D], geometry and weights on the model's device."""
        self.check_tokens(tokens)
        # Not `tokens.to`: a compiled graph that reads `model_id` is specialized to its value.
        geometry, weights = tokens.geometry, tokens.weights
        with disable_autocast(self.device):
            indices = tokens.indices.to(self.device).unflatten(1, (-1, self.config.codes_per_cell))
            features = self.quantizer.lookup(indices)
        geometry = None if geometry is None else Geometry(*(part.to(self.device) for part in geometry))
        return features, geometry, None if weights is None else weights.to(self.device)

    def to_gaussians(self, latents: Tensor, size: Size, quantize: bool) -> tuple[Tensor, Geometry]:
        """Return the features [B, K, D] and the geometry of `latents`, with gradients."""
        if not isinstance(quantize, bool):
            raise InputError(f"quantize must be True or False, not {quantize!r:.80}")
        features, geometry = self._denormalize_latents(latents, size)
        if not quantize:
            return features, geometry
        tokens = self.from_latents(latents, size)
        assert tokens.geometry is not None
        features = apply_straight_through(features, self.get_codes()[0][tokens.indices])
        return features, Geometry(*map(apply_straight_through, geometry, tokens.geometry))

    def _denormalize_latents(self, latents: Tensor, size: Size) -> tuple[Tensor, Geometry]:
        layout, codes = self._get_latent_layout(size), self.get_codes()[0]
        check_latents(latents, layout.count_range[-1], GEOMETRY_DIM + codes.shape[1])
        with disable_autocast(self.device):
            mean, deviation = self.quantizer.compute_latent_statistics(codes)
            shapes, features = (latents.to(mean) * deviation + mean).tensor_split([GEOMETRY_DIM], dim=-1)
            geometry = layout.get_shape_normalizer(self.device).to_geometry(shapes)
            if self.shape_codes is None:
                geometry = geometry._replace(means=layout.clamp_means(geometry.means))
            return features, geometry

    def check_tokens(self, tokens: Tokens) -> None:
        """Reject tokens that this model cannot decode."""
        self._check_fields(tokens)
        self._check_layout(tokens)
        if self.head.has_fixed_shapes:  # `Tokens.weights` depends on the shape table
            get_table_indices(tokens)

    def check_sequence(self, tokens: Tokens) -> None:
        """Also reject what ids and .gtok files cannot hold: gates, padding, and a count that `encode` cannot give."""
        self.check_tokens(tokens)
        if tokens.gates is not None:
            raise InputError("gated tokens have no ids or .gtok file: use `encode(budget=)`, or an atlas's anchor")
        if tokens.counts is not None and not tokens.live.all():
            raise InputError("these images have different counts of Gaussians: take them one by one, as tokens[i]")
        self._check_count(tokens)

    def _make_model_id(self) -> Any:
        if not torch.compiler.is_compiling():
            return self.get_token_id()
        return DeferredId(self.hasher, [tensor.detach().clone() for tensor in self.quantizer.list_identity_tensors()])

    def _check_fields(self, tokens: Tokens) -> None:
        if not isinstance(tokens, Tokens):
            raise InputError(
                f"tokens must be Tokens, not {describe_value(tokens)}: `make_tokens` joins indices and geometry"
            )
        if not torch.compiler.is_compiling() and tokens.model_id != (token_id := self.get_token_id()):
            raise InputError(f"these tokens come from another model ({tokens.model_id}), not this one ({token_id})")
        if tokens.geometry is None and self.head.has_geometry:
            raise InputError("these tokens have indices but no geometry: this model needs means, scales and rotations")
        if tokens.geometry is not None and not self.head.has_geometry:
            raise InputError("a grid model's tokens are indices alone, but these have geometry")
        if tokens.weights is not None and not self.head.has_variable_count:
            raise InputError("counts and gates are for an elastic model, and this one has a fixed count")
        table = tokens.shape_table
        if table is not None and self.head.has_fixed_shapes and len(table.rows) != len(self.head.get_shape_codes()):
            raise InputError(
                f"these tokens have {len(table.rows)} shapes, and this model {len(self.head.get_shape_codes())}"
            )
        expected = self.head.get_map_size(self.resolve_size(tokens.size)), self.quantizer.codebook_size
        if (actual := (tuple(tokens.map_size), tokens.codebook_size)) != expected:
            raise InputError(
                f"at size {tokens.size} this model's map_size and codebook_size are {expected}, not {actual}: "
                "`make_tokens` takes another size="
            )
        if not torch.compiler.is_compiling():
            tokens.check_values()

    def _check_layout(self, tokens: Tokens) -> None:
        layout = self.get_layout(tokens.size)
        try:
            layout.check_index_count(tokens.indices.shape[1])
        except InputError as error:
            raise InputError(f"{error}: check that size={tokens.size} is the image's (H, W)") from None
        if tokens.means is not None and self.shape_codes is None and not torch.compiler.is_compiling():
            layout.check_means(tokens.means)

    def _check_count(self, tokens: Tokens) -> None:
        actual = tokens.indices.shape[1]
        if actual != (expected := self.resolve_count(tokens.size, actual) * self.config.codes_per_cell):
            raise InputError(f"an image of size {tokens.size} takes {expected} Gaussians, not {actual}: {SIZE_HINT}")

    def _check_quantization_error(self, tokens: Tokens, quantized: Tokens) -> None:
        """Reject a mean that is more than one offset unit from both its origin and its quantized mean."""
        assert tokens.means is not None and quantized.means is not None
        means = tokens.means.detach().to(self.device)
        normalizer = self.get_layout(tokens.size).get_shape_normalizer(self.device, means)
        errors, offsets = ((means - points).abs().amax(dim=-1) for points in (quantized.means, normalizer.origins))
        if (is_too_far := errors.minimum(offsets) > normalizer.offset_unit).any():
            image, index = is_too_far.nonzero()[0].tolist()
            raise InputError(
                f"the nearest shape would move Gaussian {index} of image {image} by {errors[image, index]:.1f} cells: "
                "a discrete model's Gaussians must keep the order of `encode`, each near its own cell or anchor"
            )

    def resolve_count(self, size: Size, actual_count: int | None) -> int:
        """Return the model's fixed count, or `actual_count` if that is a valid budget or a prefix of a set."""
        size, layout = self.resolve_size(size), self.get_layout(size)
        if layout.is_set and actual_count is not None and 0 < actual_count < layout.count_range[0]:
            return actual_count
        try:
            return self.get_token_count(size, actual_count if self.head.has_variable_count else None)
        except InputError as error:
            raise InputError(f"{error}: {SIZE_HINT}") from None

    def _get_latent_layout(self, size: Size) -> TokenLayout:
        if not self.head.has_geometry:
            raise InputError("a grid's tokens have no geometry, so they are not latents: use `to_ids`")
        if self.head.has_variable_count:
            raise InputError(
                "a variable-count model's Gaussians have no fixed origins, so no latents: use `make_tokens`"
            )
        return self.get_layout(size)

    def _restore_order(self, tokens: Tokens) -> Tokens:
        if tokens.geometry is None or tokens.counts is not None or tokens.shape_indices is not None:
            return tokens
        tokens = tokens if self.shape_codes is None else tokens.to(self.device)
        assert tokens.geometry is not None
        with enforce_float32(self.device):
            order = self.get_layout(tokens.size).find_token_order(tokens.geometry, self.shape_codes)
        return tokens if order is None else tokens.select_gaussians(order)

    def _quantize_geometry(self, tokens: Tokens, try_equivalent_forms: bool = False) -> Tokens:
        """Replace continuous geometry by the nearest shapes, if the model is discrete.

        The head parameterizes a Gaussian as the codebook has learned it. A caller may swap its axes or add pi.
        """
        if (codes := self.shape_codes) is None or tokens.shape_indices is not None:
            return tokens
        self._check_count(tokens)
        tokens, layout = tokens.to(self.device), self.get_layout(tokens.size)
        assert tokens.geometry is not None
        normalizer = layout.get_shape_normalizer(self.device, tokens.geometry.means)
        position_codes = layout.compute_position_codes(tokens.geometry.means, tokens.live)
        forms = list_equivalent_forms(tokens.geometry) if try_equivalent_forms else [tokens.geometry]
        with enforce_float32(self.device):
            shapes = torch.stack([*map(normalizer.to_shapes, forms)])
            candidates = find_nearest_codes(shapes, codes)  # [forms, B, K]
        best_forms = (shapes - codes[candidates]).square().sum(dim=-1).argmin(dim=0, keepdim=True)
        table_indices = position_codes * len(codes) + candidates.gather(0, best_forms)[0]
        return replace(tokens, **layout.make_shape_table(codes).make_token_fields(table_indices))

"""Every setting, with its default and its validation. Defaults are the paper's for CIFAR-100."""

import logging
import math
import operator
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_serializer, model_validator

from gaussiantoken.config.registry import HEADS, LOSSES, QUANTIZERS
from gaussiantoken.config.section import Section
from vqgan_trunk import discriminator, lpips

log = logging.getLogger(__name__)

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]

# The keys of `model` that every tokenizer reads. A head or quantizer lists the others that it reads in `settings`.
COMMON_KEYS = {"image_size", "width", "multipliers", "blocks", "patch", "norm", "feature_dim", "codebook_decay"}
COMPONENT_KEYS = {"head", "head_options", "quantizer", "quantizer_options"}
# Where nothing reads one of these, its value is ignored. Any other unread key must have its default.
IGNORABLE_KEYS = {"head_width", "dropout", "norm_groups", "restart_below"}
# Training logs these beside the losses, so no extra loss may take their names.
RESERVED_METRICS = {"total", "hinge", "discriminator", "real_logit", "fake_logit", "mean_scale", "gradient_norm"}
RESERVED_METRICS |= {"restart_rate", "learning_rate"}

# Upper bounds, far above any trained model, so that a wrong config fails before it allocates.
MAX_CODEBOOK_SIZE = 1 << 20
MAX_ROUNDS = 256
MAX_WEIGHT_COUNT = 1 << 32
Width = Annotated[int, Field(gt=0, le=16384)]
Stride = Annotated[int, Field(gt=0, le=256)]
SmallCount = Annotated[int, Field(gt=0, le=64)]
CodebookSize = Annotated[int, Field(ge=2, le=MAX_CODEBOOK_SIZE)]


class ModelConfig(Section):
    """The architecture of a tokenizer. A model directory stores it in config.json."""

    image_size: Annotated[int, Field(gt=0, le=4096)] = 32  # the side of the training images

    # Trunk
    width: Width = 128
    multipliers: Annotated[tuple[SmallCount, ...], Field(min_length=1, max_length=12)] = (1, 2)  # of `width`, by level
    blocks: SmallCount = 4  # residual blocks in each level, and in the middle
    patch: Stride = 1  # pixels on the side of a cell at the finest level
    norm: Literal["group", "none"] = "group"
    norm_groups: Width = 32
    dct_shortcut: Annotated[bool, Field(exclude_if=operator.not_)] = False  # the trunk corrects a fixed block DCT
    learned_encoder: Annotated[bool, Field(exclude_if=bool)] = True  # if false, the encoder is that DCT alone

    # Head
    head: str = "query"
    head_options: dict[str, Any] = Field(default_factory=dict)
    head_width: Width = 64  # E
    num_gaussians: Annotated[int, Field(gt=0, le=65536)] | None = None  # K, for the query head
    gaussians_per_cell: Annotated[int, Field(gt=0, le=256)] = 1  # for the dense head
    map_scale: Stride = 1  # cells of the splatted map on the side of one encoder cell
    dropout: Decay = 0.1  # in the query head's attention layers

    # Rounds of the elastic head. `budgets` holds the count after each. The last three are for ablations.
    budgets: Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=MAX_ROUNDS)] | None = None
    partial_rounds: Fraction = 0.5  # in training, the fraction of rounds that stop at a random smaller count
    largest_error: PositiveFloat | None = None  # outside training; see `ElasticHead._compute_damping`
    additions: Literal["policy", "error", "uniform", "random"] = "policy"
    update_network: bool = True  # if false, a Gaussian is not updated after the round that adds it
    bounded_anisotropy: bool = True  # if false, the aspect ratio is exponential in the summed updates

    # Quantizer
    quantizer: Annotated[str, Field(exclude_if=lambda name: name == "vq")] = "vq"
    quantizer_options: dict[str, Any] = Field(default_factory=dict)
    feature_dim: Width = 3  # D
    codebook_size: CodebookSize = 1024  # N
    codes_per_cell: SmallCount = 1  # R, the residual codes of the grid head
    shape_codebook_size: CodebookSize | None = None  # S; if set, geometry is discrete
    rotation_trick: bool = True  # the gradient estimator of the feature codes; if false, straight-through
    codebook_decay: Decay = 0.8
    restart_below: Decay = 1 / 12  # a fraction of uniform usage: a count of 2 at the paper's CIFAR batch

    @property
    def head_class(self) -> Any:
        return HEADS.get_component(self.head)

    @property
    def quantizer_class(self) -> Any:
        return QUANTIZERS.get_component(self.quantizer)

    @property
    def widths(self) -> list[int]:
        return [self.width * multiplier for multiplier in self.multipliers]

    @property
    def encoder_stride(self) -> int:
        """Pixels on the side of one cell of the encoder's map."""
        return self.patch * 2 ** (len(self.multipliers) - 1)

    @property
    def map_stride(self) -> int:
        """Pixels on the side of one cell of the splatted map."""
        return self.encoder_stride // self.map_scale

    @property
    def map_size(self) -> int:
        return self.image_size // self.map_stride

    @property
    def trunk_radius(self) -> int:
        """An upper bound on the receptive field of the encoder or decoder without norms, in encoder cells a side."""
        levels = sum(0.5**level for level in range(len(self.multipliers)))
        return math.ceil((2 * self.blocks + 1) * (1 + levels))

    @property
    def is_discrete(self) -> bool:
        """Whether indices alone make up a token."""
        head = self.head_class
        return not head.has_geometry or head.has_fixed_shapes or self.shape_codebook_size is not None

    @classmethod
    def find_unused_keys(cls, settings: Mapping[str, Any]) -> set[str]:
        """Return the keys that no part of the model described by the unvalidated `settings` reads."""
        head = HEADS.get_component(str(settings.get("head", cls.model_fields["head"].default)))
        quantizer = QUANTIZERS.get_component(str(settings.get("quantizer", cls.model_fields["quantizer"].default)))
        conditional = {
            "norm_groups": settings.get("norm") != "none",
            "shape_codebook_size": head.has_geometry and not head.has_fixed_shapes,
            "restart_below": settings.get("shape_codebook_size") is not None,
        }
        used = {*head.settings, *quantizer.settings, *filter(conditional.get, conditional)}
        return cls.model_fields.keys() - COMMON_KEYS - COMPONENT_KEYS - used

    @model_validator(mode="before")
    @classmethod
    def migrate_stored_settings(cls, settings: Any) -> Any:
        """Drop the unused keys of a config stored by 0.2.0, which lists every key and accepted any value for them."""
        stored_keys = (
            cls.model_fields.keys() - COMPONENT_KEYS - {"largest_error", "dct_shortcut", "learned_encoder"}
        )  # it may lack these
        if not isinstance(settings, dict) or stored_keys - settings.keys():
            return settings
        unused = cls.find_unused_keys(settings)
        if ignored := cls._find_non_default_keys(settings, unused - IGNORABLE_KEYS):
            log.warning("Ignoring model.%s, which this model does not read", ", model.".join(ignored))
        return {key: value for key, value in settings.items() if key not in unused}

    @model_validator(mode="after")
    def _validate_model(self) -> Self:
        unused = self.find_unused_keys(vars(self))
        if rejected := self._find_non_default_keys(vars(self), unused - IGNORABLE_KEYS):
            raise ValueError(
                f"{rejected[0]} has no effect with head={self.head} and quantizer={self.quantizer}: remove it"
            )
        vars(self).update({key: ModelConfig.model_fields[key].default for key in unused})  # as after save and load
        # With their defaults filled in, so that a saved model does not depend on those.
        for key, registry, name in (
            ("head_options", HEADS, self.head),
            ("quantizer_options", QUANTIZERS, self.quantizer),
        ):
            vars(self)[key] = registry.parse_options(name, vars(self)[key], key).model_dump(mode="json")
        if self.image_size % self.encoder_stride:
            raise ValueError(f"image_size must be a multiple of the trunk's stride, {self.encoder_stride}")
        if self.encoder_stride % self.map_scale:
            raise ValueError(f"map_scale must divide the trunk's stride, {self.encoder_stride}")
        if self.norm == "group" and any(width % self.norm_groups for width in self.widths):
            raise ValueError(
                f"each level's width must be a multiple of {self.norm_groups} (norm_groups), not {self.widths}"
            )
        if not (self.learned_encoder or self.dct_shortcut):
            raise ValueError("learned_encoder=false needs dct_shortcut=true")
        if self.dct_shortcut and self.feature_dim > (limit := 3 * self.encoder_stride**2):
            raise ValueError(f"with dct_shortcut, feature_dim must be at most the {limit} values of a cell")
        self.head_class.validate_config(self)
        self.quantizer_class.validate_config(self)
        if (weight_count := self._estimate_weight_count()) > MAX_WEIGHT_COUNT:
            raise ValueError(
                f"the model would have about {weight_count:,} weights, and the limit is {MAX_WEIGHT_COUNT:,}: lower "
                "width, multipliers, blocks, head_width, feature_dim or codebook_size"
            )
        return self

    @model_serializer(mode="wrap")
    def _omit_unused_keys(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """An earlier release can so read every model that uses only its features."""
        unused = self.find_unused_keys(vars(self))
        return {key: value for key, value in serialize(self).items() if key not in unused and value not in (None, {})}

    @classmethod
    def _find_non_default_keys(cls, settings: Mapping[str, Any], keys: set[str]) -> list[str]:
        return sorted(key for key in keys & settings.keys() if settings[key] != cls.model_fields[key].default)

    def _estimate_weight_count(self) -> int:
        """Sum the terms that can dominate: residual blocks, strided convolutions, the head and the codebooks."""
        first, last = self.widths[0], self.widths[-1]
        blocks = 36 * self.blocks * sum(width**2 for width in [*self.widths, last])
        strided = 30 * first * self.patch**2 + last * self.feature_dim * (self.map_scale + 2) ** 2
        codebooks = self.codes_per_cell * self.codebook_size * self.feature_dim
        head = self.head_class.weight_matrix_count * self.head_width + self.gaussians_per_cell * self.feature_dim
        return blocks + strided + head * self.head_width + codebooks


class LossConfig(Section):
    """The weight of each loss. At zero, its network is not loaded."""

    l1: NonNegativeFloat = 1.0
    l2: NonNegativeFloat = 0.0
    log_l2: Annotated[NonNegativeFloat, Field(exclude_if=operator.not_)] = 0.0  # the log of each image's `l2`
    lpips: NonNegativeFloat = 1.0
    commitment: NonNegativeFloat = 0.25
    shape_commitment: NonNegativeFloat = 0.25  # for discrete geometry
    rounds: NonNegativeFloat = 2.0  # the elastic head's squared error before its last round
    policy: NonNegativeFloat = 0.01  # its error in predicting the gain of each addition
    gan: NonNegativeFloat = 0.1
    # Fractions of the run. LPIPS and the discriminator run from the first, and the GAN's loss applies from the later.
    perceptual_start: Annotated[Decay, Field(exclude_if=operator.not_)] = 0.0
    gan_start: Fraction = 5 / 30
    adaptive_gan: bool = False  # multiply `gan` by VQGAN's ratio of gradient norms
    lecam: NonNegativeFloat = 0.05
    discriminator_width: Annotated[int, Field(gt=0, le=1024)] = 64
    vgg_weights: str | None = None  # a local file for LPIPS, instead of the download
    # By name: weights of registered losses and of a component's auxiliary losses, and options of registered losses.
    extra: dict[str, NonNegativeFloat] = Field(default_factory=dict, exclude_if=operator.not_)
    options: dict[str, dict[str, Any]] = Field(default_factory=dict, exclude_if=operator.not_)

    def parse_options(self, name: str) -> BaseModel:
        return LOSSES.parse_options(name, self.options.get(name, {}), f"loss.options.{name}")

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        if not (self.l1 or self.l2 or self.log_l2 or self.lpips or any(self.extra.values())):
            raise ValueError("one of l1, l2, log_l2, lpips and extra must be above zero")
        if self.perceptual_start and not (self.l1 or self.l2 or self.log_l2 or any(self.extra.values())):
            raise ValueError("before perceptual_start, one of l1, l2, log_l2 and extra must be above zero")
        if reserved := sorted(self.extra.keys() & {*LossConfig.model_fields, *RESERVED_METRICS}):
            raise ValueError(f"extra.{reserved[0]} has the name of a built-in loss or metric")
        if unweighted := sorted(self.options.keys() - self.extra.keys()):
            raise ValueError(f"options.{unweighted[0]} has no effect without a weight in extra.{unweighted[0]}")
        return self


class DataConfig(Section):
    crop: Literal["center", "random", "random_resized"] = "center"
    flip: bool = False
    workers: Annotated[int, Field(ge=0, le=1024)] | None = None  # per rank; the default depends on the device


class TrainConfig(Section):
    epochs: PositiveFloat = 30
    steps: PositiveInt | None = None  # if set, it replaces `epochs`
    batch_size: Annotated[int, Field(gt=0, le=1 << 20)] = 384  # images in one update, over all ranks and accumulation
    accumulation: PositiveInt = 1  # passes into which each rank splits its slice of a batch
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = 0

    optimizer: Annotated[Literal["adamw", "muon"], Field(exclude_if=lambda name: name == "adamw")] = "adamw"
    learning_rate: PositiveFloat = 2e-4
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.01  # AdamW's; at zero this is Adam
    warmup: Fraction = 1 / 30  # of the run
    schedule: Literal["default", "authors"] = "default"  # of the learning rate and the query head's largest scale
    clip_norm: PositiveFloat | None = None  # the largest gradient norm of each network
    average_decay: Decay = 0.999  # of the EMA of the weights

    init_from: str | None = None  # a model to fine-tune; its architecture replaces the `model` section
    decoder_only: bool = False

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool | None = None  # with torch.compile; the default depends on the device
    activation_checkpointing: bool = False

    log_every: PositiveInt = 50
    validate_every: PositiveInt = 1000
    checkpoint_every: PositiveInt = 1000
    keep_checkpoints: Annotated[int, Field(ge=2)] = 3  # at least two, so that a damaged one has a fallback
    max_bad_steps: PositiveInt = 25  # consecutive steps with NaN or infinity, after which the run stops
    trackers: tuple[str, ...] = ("tensorboard",)  # by accelerate's names

    @model_validator(mode="after")
    def _validate_fine_tuning(self) -> Self:
        if self.decoder_only and self.init_from is None:
            raise ValueError("decoder_only needs a model to start from: set train.init_from")
        return self


class Config(Section):
    """A validated training config with the sections `model`, `loss`, `data` and `train`, from `load_config`."""

    model: ModelConfig
    loss: LossConfig = Field(default_factory=LossConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)

    @property
    def auxiliary_loss_weights(self) -> dict[str, float]:
        """The default weights of the auxiliary losses that the head and the quantizer declare."""
        return {**self.model.quantizer_class.default_loss_weights, **self.model.head_class.default_loss_weights}

    @model_validator(mode="after")
    def _validate_sections(self) -> Self:
        for name, min_size in (("lpips", lpips.MIN_IMAGE_SIZE), ("gan", discriminator.MIN_IMAGE_SIZE)):
            if getattr(self.loss, name) and self.model.image_size < min_size:
                raise ValueError(f"loss.{name} needs a model.image_size of at least {min_size}")
        for name in self.loss.options.keys() | (self.loss.extra.keys() - self.auxiliary_loss_weights.keys()):
            self.loss.parse_options(name)
        if self.train.compile and self.loss.adaptive_gan:
            raise ValueError("loss.adaptive_gan takes gradients inside the decoder, so train.compile cannot apply")
        if self.train.decoder_only and self.model.head_class.encodes_through_decoder:
            raise ValueError(
                f"the {self.model.head} head encodes through the decoder, so train.decoder_only cannot apply"
            )
        if self.train.compile and self.model.head_class.needs_gradients_to_encode:
            raise ValueError(
                f"the {self.model.head} head takes gradients inside the forward pass, so train.compile cannot apply"
            )
        return self

"""The authors' config.yaml as a `ModelConfig`. A setting that would change the result, and that we lack, is refused."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gaussiantoken.config.schema import ModelConfig
from gaussiantoken.config.section import validate_settings
from gaussiantoken.config.yaml_files import read_yaml
from gaussiantoken.errors import InputError

# By the last part of a key, in any section: the only value that we implement.
SUPPORTED_VALUES: dict[str, Any] = {
    "accept_image_fmap": False,
    "activation": "relu",
    "add_identity": True,
    "affine_param": False,
    "channel_last": True,
    "double_z": False,
    "heads": 1,
    "include_opa": False,
    "n_levels": 1,
    "n_points": 4,
    "num_fcs": 2,
    "num_heads": 4,
    "num_layers": 2,
    "op_param_share": False,
    "operation_order": ["cross_attn", "ffn", "refine"] * 3,
    "out_ch": 3,
    "out_norm": False,
    "pe_version": "sine",
    "pre_norm": True,
    "refine_state": [0, 1],
    "residual_mode": "cat",
    "use_cosine_sim": False,
    "xy_range": [-1, 1],
}
# Sizes, which are validated when the weights are loaded.
SIZE_KEYS = {
    *("ch", "ch_mult", "codebook_size", "dim", "dim_feature", "embed_dim", "feature_dim", "in_channels", "in_dim"),
    *("num_anchor", "num_gs", "num_res_blocks", "out_dim", "z_channels", "codebook_dim"),
}
# These act only in training, or not at all. A whole section can be named.
IGNORED_KEYS = {
    *("anchor_grad", "ckpt_path", "commitment_weight", "decay", "dropout", "ema_update", "ffn_drop", "ignore_keys"),
    *("ins_feat_grad", "kmeans_init", "kmeans_iters", "learnable_codebook", "loss_cfg", "lr_scheduler_cfg"),
    *("optim_disc_cfg", "optim_gen_cfg", "proj_drop", "resolution", "rotation_trick", "spconv_cfg", "sync_codebook"),
    *("threshold_ema_dead_code", "use_ema", "image_key", "monitor"),
    # The other arguments of their quantizer.
    *("affine_param_batch_decay", "affine_param_codebook_decay", "codebook_diversity_loss_weight", "eps", "reinmax"),
    *("codebook_diversity_temperature", "commitment_use_cross_entropy_loss", "freeze_codebook", "manual_ema_update"),
    *("in_place_codebook_optimizer", "layernorm_after_project_in", "manual_in_place_optimizer_update", "sync_kmeans"),
    *("orthogonal_reg_active_codes_only", "orthogonal_reg_max_codes", "orthogonal_reg_weight", "sample_codebook_temp"),
    *("return_zeros_for_masked_padding", "separate_codebook_per_head", "stochastic_sample_codes", "straight_through"),
    *("sync_affine_param", "sync_update_v"),
}
MIN_SCALE = 0.1


def read_settings(path: Path) -> ModelConfig:
    try:
        model = read_yaml(path)["model"]
        if not model["class_path"].endswith(".GQGAN"):
            raise InputError(f"{path}: class_path={model['class_path']} is not implemented, only GQGAN")
        arguments = model["init_args"]
        trunk, side = arguments["img_encoder_cfg"], arguments["fm_shape"][0]
        # Their model ignores its own `embed_dim` and `num_gs`, so a saved config can hold unrelated defaults there.
        anchors = arguments["gs_embed_cfg"].get("gaussian_lifter_cfg", {})
        settings = {
            "image_size": side * 2 ** (len(trunk["ch_mult"]) - 1),
            "width": trunk["ch"],
            "multipliers": trunk["ch_mult"],
            "blocks": trunk["num_res_blocks"],
            "head_width": anchors.get("embed_dim") or arguments["embed_dim"],
            "num_gaussians": anchors.get("num_anchor") or arguments["num_gs"],
            "feature_dim": arguments["z_channels"],
            "codebook_size": arguments["vq_cfg"]["codebook_size"],
            "codebook_decay": arguments["vq_cfg"].get("decay", 0.8),
        }
        unsupported = list(_find_unsupported_settings(arguments, "", side))
    except KeyError as error:
        raise InputError(f"{path} is not a config of the authors' model: it has no {error}") from None
    except (TypeError, AttributeError, IndexError) as error:
        raise InputError(f"{path} is not a config of the authors' model: {error}") from None
    if unsupported:
        raise InputError(f"{path} has settings that are not implemented: {'; '.join(unsupported)}")
    return validate_settings(ModelConfig, settings, str(path))


def _find_unsupported_settings(section: dict[str, Any], prefix: str, side: int) -> Iterator[str]:
    supported_values = SUPPORTED_VALUES | {"fm_shape": [side, side]}
    for key, value in section.items():
        if key in IGNORED_KEYS or key in SIZE_KEYS:
            continue
        if isinstance(value, dict):
            yield from _find_unsupported_settings(value, f"{prefix}{key}.", side)
        elif key in ("initial_scale_range", "final_scale_range"):  # the checkpoint holds the upper end
            if value[0] != MIN_SCALE:
                yield f"{prefix}{key}={value} (only from {MIN_SCALE})"
        elif key in supported_values:
            if value != supported_values[key]:
                yield f"{prefix}{key}={value} (only {supported_values[key]})"
        elif value is not None:
            yield f"{prefix}{key}={value} (unknown)"

"""Map the state-dict keys of the authors' model to those of this library."""

import re

EMA_PREFIX = "model_ema."
UNUSED_KEYS = re.compile(
    r"(loss|model_ema|fid|inception|lpip|psnr|ssim)\."
    r"|gs_embed\.op_module_map\.|gs_embed\.gaussian_lifter\.instance_feature$"
    r"|gs_embed\.layers\.[25]\.(to_features|range_scheduler)\.|quantize\._codebook\.(initted|embed_avg)$"
)
# How our names of the trained parameters end. Buffers have no EMA copy.
PARAMETER_SUFFIXES = ("weight", "bias", "gain", "anchors")

# Applied in order, each to the result of those before. Their head lists attention, merge and refinement for each of
# the three rounds as nine layers.
RENAMES = [
    (r"^img_(encoder|decoder)\.", r"\1."),
    (r"\.mid_block\.", ".middle."),
    (r"\.(?:down|up)\.(\d+)\.block\.", r".levels.\1."),
    (r"\.down\.(\d+)\.downsample\.", r".downsamplers.\1."),
    (r"\.up\.(\d+)\.upsample\.conv1\.", lambda match: f".upsamplers.{int(match[1]) - 1}."),
    (r"\.adaptive\.", ".adaptive_norms."),
    (r"\.nin_shortcut\.", ".shortcut."),
    (r"^quantize\._codebook\.embed$", "quantizer.levels.0.codes"),
    (r"^quantize\._codebook\.cluster_size$", "quantizer.levels.0.usage"),
    (r"^gs_embed\.", "head."),
    (r"\.fm_lifter\.input_proj\.", ".projection."),
    (r"\.gaussian_lifter\.anchor$", ".anchors"),
    (r"\.anchor_encoder\.xy_fc\.", ".embedding.position."),
    (r"\.anchor_encoder\.rot_fc\.", ".embedding.rotation."),
    (r"\.anchor_encoder\.feature_fc\.", ".embedding.features."),
    (r"\.anchor_encoder\.(scale|output)_fc\.", r".embedding.\1."),
    (r"\.attn_encoder\.layers\.", ".memory_layers."),
    (r"(memory_layers\.\d+)\.self_attn\.", r"\1.deformable."),
    (r"(memory_layers\.\d+)\.norm1\.", r"\1.deformable_norm."),
    (r"(memory_layers\.\d+)\.norm2\.", r"\1.feed_forward_norm."),
    (r"^head\.layers\.8\.range_scheduler\.current_range_max$", "head.max_scale"),
    (r"^head\.layers\.8\.to_features\.", "head.to_features.layers."),
    (r"^head\.layers\.([147])\.pre_norm_layer\.", r"head.layers.\1.merge_norm."),
    (r"^head\.layers\.([147])\.identity_fc\.", r"head.layers.\1.merge_linear."),
    (r"^head\.layers\.([147])\.layers\.0\.0\.", r"head.layers.\1.merge_feed_forward.0."),
    (r"^head\.layers\.([147])\.layers\.1\.", r"head.layers.\1.merge_feed_forward.3."),
    (r"^head\.layers\.([258])\.layers\.", r"head.layers.\1.readout.layers."),
    (r"^head\.layers\.(\d+)\.", lambda match: f"head.rounds.{int(match[1]) // 3}."),
    (r"\.layers\.11\.scale$", ".gain"),
    (r"(rounds\..*)\.norm1\.", r"\1.self_attention_norm."),
    (r"(rounds\..*)\.norm2\.", r"\1.deformable_norm."),
    (r"(rounds\..*)\.norm3\.", r"\1.feed_forward_norm."),
    (r"\.self_attn\.", ".self_attention."),
    (r"\.cross_attn\.", ".deformable."),
    (r"\.mlp\.", ".feed_forward."),
    (r"\.sampling_offsets\.", ".to_offsets."),
    (r"\.attention_weights\.", ".to_logits."),
    (r"\.value_proj\.", ".to_values."),
    (r"\.output_proj\.", ".to_output."),
]


def convert_key(name: str) -> str:
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
    return name


def get_ema_key(name: str) -> str:
    return EMA_PREFIX + name.replace(".", "")

"""Write a tokenizer in the layout of the authors' checkpoints, so that conversion is tested without their files."""

import re

import torch
from einops import rearrange

# A config as LightningCLI saves it, with explicit defaults. The authors' model ignores `embed_dim` and `num_gs`.
CONFIG_TEMPLATE = """
seed_everything: 0
trainer: {{precision: 16-mixed, callbacks: null}}
model:
  class_path: gstk.models.gqgan.GQGAN
  init_args:
    fm_shape: [{config.map_size}, {config.map_size}]
    img_encoder_cfg: {{resolution: 128, ch: {config.width}, ch_mult: {multipliers}, num_res_blocks: {config.blocks}}}
    z_channels: {config.feature_dim}
    vq_cfg: {{codebook_size: {config.codebook_size}, heads: 1, eps: 1.0e-05, channel_last: true, sync_kmeans: true}}
    gs_embed_cfg:
      gaussian_lifter_cfg: {{num_anchor: {config.num_gaussians}, embed_dim: {config.head_width}, include_opa: false}}
      spconv_cfg: {{kernel_size: 5}}
      operation_order: [cross_attn, ffn, refine, cross_attn, ffn, refine, cross_attn, ffn, refine]
    image_key: image
    use_ema: true
    embed_dim: 256
    num_gs: 256
    xy_range: [-1, 1]
    initial_scale_range: [0.1, 0.5]
    final_scale_range: [0.1, 0.5]
    include_opa: false
ckpt_path: null
"""
ROUND_OFFSETS = {"layers": 0, "merge": 1, "readout": 2}
# Regular expressions that map gaussiantoken's state-dict keys to the authors', applied in order.
RENAMES = [
    (r"encoder\.levels\.(\d)", r"encoder.down.\1.block"),
    (r"decoder\.levels\.(\d)", r"decoder.up.\1.block"),
    (r"downsamplers\.(\d)", r"down.\1.downsample"),
    (r"upsamplers\.(\d)", lambda match: f"up.{int(match[1]) + 1}.upsample.conv1"),
    (r"^(encoder|decoder)", r"img_\1"),
    (r"(memory_layers\.\d\.)deformable\.", r"\1self_attn."),
    (r"(memory_layers\.\d\.)deformable_norm", r"\1norm1"),
    (r"(memory_layers\.\d\.)feed_forward_norm", r"\1norm2"),
    (
        r"rounds\.(\d)\.(layers|merge|readout)",
        lambda match: f"layers.{3 * int(match[1]) + ROUND_OFFSETS[match[2]]}.{match[2]}",
    ),
]
REPLACEMENTS = {
    "middle": "mid_block",
    "shortcut": "nin_shortcut",
    "adaptive_norms": "adaptive",
    "quantizer.levels.0.codes": "quantize._codebook.embed",
    "quantizer.levels.0.usage": "quantize._codebook.cluster_size",
    "head.": "gs_embed.",
    "projection": "fm_lifter.input_proj",
    "anchors": "gaussian_lifter.anchor",
    "embedding.position": "anchor_encoder.xy_fc",
    "embedding.rotation": "anchor_encoder.rot_fc",
    "embedding.scale": "anchor_encoder.scale_fc",
    "embedding.features": "anchor_encoder.feature_fc",
    "embedding.output": "anchor_encoder.output_fc",
    "memory_layers": "attn_encoder.layers",
    "merge_norm": "pre_norm_layer",
    "merge_linear": "identity_fc",
    "merge_feed_forward.0": "layers.0.0",
    "merge_feed_forward.3": "layers.1",
    "readout.layers": "layers",
    "readout.gain": "layers.11.scale",
    "to_features.layers": "layers.8.to_features",
    "to_features.gain": "layers.8.to_features.11.scale",
    "max_scale": "layers.8.range_scheduler.current_range_max",
    "self_attention_norm": "norm1",
    "deformable_norm": "norm2",
    "feed_forward_norm": "norm3",
    "self_attention": "self_attn",
    "deformable": "cross_attn",
    "feed_forward": "mlp",
    "to_offsets": "sampling_offsets",
    "to_logits": "attention_weights",
    "to_values": "value_proj",
    "to_output": "output_proj",
}


def to_authors_name(name):
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    for substring, replacement in REPLACEMENTS.items():
        name = name.replace(substring, replacement)
    return name


def write_authors_layout(tokenizer, directory, file_name="checkpoints/last.ckpt"):
    """Write a checkpoint and return its path. Its EMA weights equal `tokenizer`'s; its trained weights are doubled."""
    parameters, state = dict(tokenizer.named_parameters()), {"loss.discriminator.main.0.weight": torch.ones(3)}
    for name, tensor in tokenizer.state_dict().items():
        if "upsamplers" in name:
            tensor = rearrange(tensor, "(c corner) ... -> (corner c) ...", corner=4)
        if name in parameters:
            state["model_ema." + to_authors_name(name).replace(".", "")] = tensor
            state[to_authors_name(name)] = 2 * tensor
        elif name != "quantizer.shape_moments":
            state[to_authors_name(name)] = tensor[None] if name.startswith("quantizer") else tensor
    path, config = directory / file_name, tokenizer.config
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"epoch": 29, "state_dict": state}, path)
    (directory / "config.yaml").write_text(CONFIG_TEMPLATE.format(config=config, multipliers=list(config.multipliers)))
    return path

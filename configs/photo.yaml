# 32 to 1,024 Gaussians for a photograph of 256 x 256 pixels, chosen by matching pursuit. It trains on a CPU.
model:
  image_size: 256
  width: 16
  multipliers: [3, 6]
  blocks: 1
  patch: 4
  norm: none
  dct_shortcut: true
  learned_encoder: false
  head: pursuit
  head_options: {min_count: 32, max_count: 1024}
  feature_dim: 24
  codebook_size: 4096
  codebook_decay: 0.9
loss:
  l1: 0.0
  log_l2: 0.12
  lpips: 0.0
  commitment: 0.0
  gan: 0.0
data:
  crop: center
  flip: true
train:
  steps: 9500
  batch_size: 4
  optimizer: muon
  learning_rate: 3.0e-3
  betas: [0.9, 0.95]
  warmup: 0.02
  clip_norm: 1.0

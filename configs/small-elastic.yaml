# One model for 16 to 128 Gaussians in 32 x 32 pixels, and as many for each such area of a larger image.
model:
  image_size: 32
  width: 64
  multipliers: [1]
  blocks: 1
  patch: 4
  norm: none
  head: elastic
  head_width: 64
  budgets: [16, 32, 64, 96, 128]
  largest_error: 2.4
  map_scale: 4
  feature_dim: 16
  codebook_size: 1024
  rotation_trick: false
  codebook_decay: 0.95
loss:
  l1: 0.0
  l2: 2.0
  rounds: 2.0
  lpips: 0.0
  commitment: 0.25
  gan: 0.0
data:
  crop: center
  flip: true
train:
  steps: 8000
  batch_size: 16
  learning_rate: 3.0e-3
  betas: [0.9, 0.95]
  warmup: 0.02
  clip_norm: 1.0

# The baseline for `photo` at 380 Gaussians: the same decoder, with a learned encoder, as a grid with 7 bits in each cell.
model:
  image_size: 256
  width: 16
  multipliers: [3, 6]
  blocks: 1
  patch: 4
  norm: none
  dct_shortcut: true
  head: grid
  feature_dim: 12
  codebook_size: 128
  rotation_trick: false
  codebook_decay: 0.9
loss:
  l1: 0.0
  log_l2: 0.12
  lpips: 0.0
  commitment: 0.06
  gan: 0.0
data:
  crop: center
  flip: true
train:
  steps: 9500  # as long as `photo` takes
  batch_size: 4
  optimizer: muon
  learning_rate: 3.0e-3
  betas: [0.9, 0.95]
  warmup: 0.02
  clip_norm: 1.0

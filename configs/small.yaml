# Learns on a laptop's CPU in minutes, and downloads nothing. One Gaussian for each 4 x 4 pixels, at any image size.
model:
  image_size: 32
  width: 48
  multipliers: [1]
  blocks: 1
  patch: 4
  norm: none
  head: dense
  head_width: 48
  map_scale: 2
  feature_dim: 8
  codebook_size: 1024
  codebook_decay: 0.95
loss:
  l1: 0.0
  l2: 4.0
  lpips: 0.0
  commitment: 0.25
  gan: 0.0
data:
  crop: center
  flip: true
train:
  steps: 2500
  batch_size: 32
  optimizer: muon
  learning_rate: 5.0e-3
  betas: [0.9, 0.95]
  warmup: 0.02
  clip_norm: 1.0
  compile: false  # the run is too short to repay it

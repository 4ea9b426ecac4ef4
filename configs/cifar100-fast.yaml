# The tokens and losses of cifar100, on a trunk that starts at a quarter of the resolution, with the dense head.
# It trains with Muon, and on L1 alone until `perceptual_start`.
model:
  image_size: 32
  width: 256
  multipliers: [1]
  blocks: 2
  patch: 4
  norm: none
  head: dense
  head_width: 64
  map_scale: 2
  feature_dim: 8
  codebook_size: 1024
loss:
  l1: 1.0
  lpips: 1.0
  commitment: 0.25
  gan: 0.1
  perceptual_start: 0.6
  gan_start: 0.7
  lecam: 0.05
data:
  crop: center
  flip: false
train:
  epochs: 30
  batch_size: 384
  optimizer: muon
  learning_rate: 1.0e-3
  betas: [0.9, 0.999]
  weight_decay: 0.01
  warmup: 0.03333  # one epoch
  schedule: authors

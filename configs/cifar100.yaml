# The paper's CIFAR-100 model: 64 Gaussians on a 16 x 16 map.
model:
  image_size: 32
  width: 128
  multipliers: [1, 2]
  blocks: 4
  head: query
  head_width: 64
  num_gaussians: 64
  feature_dim: 3
  codebook_size: 1024
loss:
  l1: 1.0
  lpips: 1.0
  commitment: 0.25
  gan: 0.1
  gan_start: 0.16667  # epoch 5
  lecam: 0.05
data:
  crop: center
  flip: false
train:
  epochs: 30
  batch_size: 384
  learning_rate: 2.0e-4
  betas: [0.9, 0.999]
  weight_decay: 0.01
  warmup: 0.03333  # one epoch
  schedule: authors

# `imagenet` with a codebook of shapes: a Gaussian is two ids, 20 bits in all.
model:
  image_size: 256
  width: 128
  multipliers: [1, 2, 2, 4]
  blocks: 4
  head: query
  head_width: 64
  num_gaussians: 256
  feature_dim: 8
  restart_below: 0.3333  # a count of 2 at this batch
  codebook_size: 1024
  shape_codebook_size: 1024
loss:
  l1: 1.0
  lpips: 1.0
  commitment: 0.25
  gan: 0.1
  gan_start: 0.25  # epoch 5
  lecam: 0.05
data:
  crop: random_resized
  flip: true
train:
  epochs: 20
  batch_size: 24
  learning_rate: 2.0e-4
  betas: [0.5, 0.9]
  weight_decay: 0.0
  warmup: 0.05  # one epoch
  schedule: authors

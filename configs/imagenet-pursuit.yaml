# The tokens of `photo`, with a wider decoder and the losses of `imagenet`.
model:
  image_size: 256
  width: 128
  multipliers: [1, 2]
  blocks: 2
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
  l1: 1.0
  lpips: 1.0
  commitment: 0.0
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

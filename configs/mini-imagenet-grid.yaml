# The VQGAN baseline of mini-imagenet: one level deeper, with a code for each of 16 x 16 cells.
model:
  image_size: 256
  width: 128
  multipliers: [1, 1, 2, 2, 4]
  blocks: 4
  head: grid
  feature_dim: 8
  restart_below: 0.3333  # a count of 2 at this batch
  codebook_size: 1024
loss:
  l1: 1.0
  lpips: 1.0
  commitment: 0.25
  gan: 0.1
  gan_start: 0.16667  # epoch 5
  lecam: 0.05
data:
  crop: random_resized
  flip: true
train:
  epochs: 30
  batch_size: 24
  learning_rate: 2.0e-4
  betas: [0.9, 0.999]
  weight_decay: 0.01
  warmup: 0.03333  # one epoch
  schedule: authors

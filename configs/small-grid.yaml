# The baseline for `small-discrete`: the same trunk and bits, as a grid with two residual codes in a cell.
model:
  image_size: 32
  width: 48
  multipliers: [1]
  blocks: 1
  patch: 4
  norm: none
  head: grid
  feature_dim: 12
  codebook_size: 1024
  codes_per_cell: 2
  rotation_trick: false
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
  steps: 8500  # as long as `small-discrete` takes
  batch_size: 32
  learning_rate: 5.0e-3
  betas: [0.9, 0.95]
  warmup: 0.02
  clip_norm: 1.0
  compile: false  # the run is too short to repay it

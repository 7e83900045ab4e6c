version: 1
run_dir: lit
init_from: superclass
data:
  train: shards
  weights: null
  caption_field: null
  caption_weights: null
  crop_area: null
  flip: null
  jitter: null
  jitter_share: null
  grey_share: null
  blur_share: null
  solarise_share: null
  workers: null
  decode: workers
  lanes: 8
  open_shards: 64
  max_damaged: 0.01
model:
  image:
    name: null
    args: {}
    arch: null
    size: null
    pooling: null
    crop_fraction: null
  text:
    name: null
    tokenizer: clip
    width: 16
    heads: 2
    layers: 1
    context_length: 77
    dropout: 0.0
objective:
  name: lit
  embed_dim: 16
  vocabulary: seen
  unlocked_groups: 1
  unlocked_text_groups: null
  loss: clip
  fresh_crops: false
  cached_views: 1
optimizer:
  name: adamw
  lr: 0.002
  lr_scaling: none
  decay: cosine
  final_lr: 0.0
  drops: null
  vector_lr: 1.0
  warmup: 0.1
  weight_decay: 0.05
  final_weight_decay: null
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-06
  momentum: 0.9
  clip_norm: null
train:
  steps: 4
  samples: null
  epochs: null
  batch_size: 8
  micro_batch_size: null
  activation_checkpointing: false
  first_sizes: null
  seed: 0
  log_every: 1
  checkpoint_every: 2
  checkpoint_minutes: null
  keep_checkpoints: 2
  mirror: null
  max_skipped: 5
  lengthen: false
engine:
  name: auto
  device: cpu
  zero_stage: 0
  precision: fp32
  deepspeed: null
  timeout: 600.0
  compile: auto
  peak_tflops: null
eval: null
log:
  tensorboard: false
  wandb: null

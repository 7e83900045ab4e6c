version: 1
run_dir: superclass
init_from: null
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
    name: timm:vit_tiny_patch16_224
    args:
      embed_dim: 16
      depth: 1
      num_heads: 2
      patch_size: 8
    arch: null
    size: 16
    pooling: mean
    crop_fraction: null
  text:
    name: null
    tokenizer: clip
    width: 512
    heads: 8
    layers: 12
    context_length: 77
    dropout: 0.0
objective:
  name: superclass
  loss: softmax
  idf: null
  idf_table: null
  tokenizer: clip
  context_length: 77
  markers: false
  stop_words: null
  vocabulary: seen
  prior_bias: false
  head_init: 1.0
  head_depth: 0
  asl:
  - 0.0
  - 4.0
  - 0.05
  two_way:
  - 4.0
  - 1.0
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

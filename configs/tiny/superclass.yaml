# SuperClass on a two-block ViT. It runs in seconds on any captioned shards.
#   vlp train tiny/superclass data.train=SHARDS run_dir=runs/tiny
# It checks that training works, and is too small to learn from photos.
model:
  image:
    name: open_clip:ViT-B-16
    args: {layers: 2, width: 64, head_width: 32, patch_size: 8}
    size: 32
    pooling: mean
objective:
  name: superclass
optimizer: {lr: 2.0e-3, warmup: 0.1, weight_decay: 0.05}
train: {steps: 30, batch_size: 32, log_every: 1}

# DCL on a two-block ViT. It runs in seconds on any shards.
#   vlp train tiny/dcl data.train=SHARDS run_dir=runs/tiny
# It checks that training works, and is too small to learn from photos.
model:
  image:
    name: timm:vit_tiny_patch16_224
    args: {depth: 2, embed_dim: 32, num_heads: 2, patch_size: 8}
    size: 32
    # A new class token hardly varies, so BatchNorm would magnify its rounding errors.
    pooling: mean
objective: {name: dcl, projector: [64, 32], activation: gelu}
# The projector's BatchNorm cancels the tower's last bias. With a smaller eps, Adam would turn the
# rounding in that gradient of 0 into whole steps, which differ between layouts.
optimizer: {lr: 1.0e-3, warmup: 0.1, weight_decay: 0.05, eps: 1.0e-4}
train: {steps: 30, batch_size: 32, log_every: 1}

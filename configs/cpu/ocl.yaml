# OCL on a small ViT at 32 px, in minutes on two cores.
#   vlp train cpu/ocl data.train=shards run_dir=runs/ocl
# docs/results.md has its score on CIFAR-10.
model:
  image:
    name: timm:vit_tiny_patch16_224
    args: {depth: 3, embed_dim: 96, num_heads: 3, patch_size: 8}
    size: 32
    pooling: mean
objective: {name: ocl, mask_ratio: 0.25}
optimizer: {lr: 1.0e-3, warmup: 0.1, weight_decay: 0.05, betas: [0.9, 0.95]}
train: {samples: 100000, batch_size: 64}

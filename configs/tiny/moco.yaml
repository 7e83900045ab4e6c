# MoCo v2 on a two-block ViT. It runs in seconds on any shards.
#   vlp train tiny/moco data.train=SHARDS run_dir=runs/tiny
base: tiny/dcl
objective: {name: moco, projector: [64, 32], queue: 4096, momentum: 0.9, activation: gelu}

# BYOL on a two-block ViT. It runs in seconds on any shards.
#   vlp train tiny/byol data.train=SHARDS run_dir=runs/tiny
base: tiny/dcl
objective: {name: byol, projector: [64, 32], predictor_width: 64, momentum: 0.9, activation: gelu}

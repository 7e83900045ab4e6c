# MoCo v3 on a two-block ViT. It runs in seconds on any shards.
#   vlp train tiny/mocov3 data.train=SHARDS run_dir=runs/tiny
base: tiny/dcl
objective: {name: mocov3, projector: [64, 64, 32], predictor_width: 64, momentum: 0.9, activation: gelu}

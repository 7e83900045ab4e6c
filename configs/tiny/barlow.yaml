# Barlow Twins on a two-block ViT. It runs in seconds on any shards.
#   vlp train tiny/barlow data.train=SHARDS run_dir=runs/tiny
base: tiny/dcl
objective: {name: barlow, projector: [64, 32], activation: gelu}

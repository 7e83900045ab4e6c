# DCLW on a two-block ViT. It runs in seconds on any shards.
#   vlp train tiny/dclw data.train=SHARDS run_dir=runs/tiny
base: tiny/dcl
objective: {name: dclw, projector: [64, 32], activation: gelu}

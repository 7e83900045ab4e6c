# SimSiam on a two-block ViT. It runs in seconds on any shards.
#   vlp train tiny/simsiam data.train=SHARDS run_dir=runs/tiny
base: tiny/dcl
objective: {name: simsiam, projector: [64, 64], predictor_width: 32, activation: gelu}

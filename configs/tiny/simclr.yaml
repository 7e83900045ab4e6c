# SimCLR with LARS on a two-block ViT. It runs in seconds on any shards.
#   vlp train tiny/simclr data.train=SHARDS run_dir=runs/tiny
base: tiny/dcl
optimizer: {name: lars, lr: 0.3, vector_lr: 0.002, weight_decay: 1.0e-6}
objective: {name: simclr, projector: [64, 32], activation: gelu}

# Alignment and uniformity on a two-block ViT. It runs in seconds on any shards.
#   vlp train tiny/align_uniform data.train=SHARDS run_dir=runs/tiny
base: tiny/dcl
objective: {name: align_uniform, projector: [32]}

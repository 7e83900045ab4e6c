# iBOT on a two-block ViT. It runs in seconds on any shards.
#   vlp train tiny/ibot data.train=SHARDS run_dir=runs/tiny
base: tiny/dcl
model: {image: {pooling: class}}
objective: {name: ibot, projector: [64, 32], prototypes: 64, local_crops: 2, momentum: 0.9}

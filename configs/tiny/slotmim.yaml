# SlotMIM on a two-block ViT. It runs in seconds on any shards.
#   vlp train tiny/slotmim data.train=SHARDS run_dir=runs/tiny
base: tiny/dcl
objective: {name: slotmim, projector: [64, 32], predictor: [64], prototypes: 8, momentum: 0.9}

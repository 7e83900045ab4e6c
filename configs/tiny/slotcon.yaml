# SlotCon without BatchNorm on a two-block ViT. It runs in seconds on any shards.
#   vlp train tiny/slotcon data.train=SHARDS run_dir=runs/tiny
base: tiny/slotmim
objective: {name: slotcon, projector: [64, 32], predictor: [64], prototypes: 8, momentum: 0.9, batch_norm: false}

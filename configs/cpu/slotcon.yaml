# SlotCon on a small ViT at 32 px, in minutes on two cores.
#   vlp train cpu/slotcon data.train=shards run_dir=runs/slotcon
# docs/results.md compares its masks with objects.
base: cpu/slotmim
objective: {name: slotcon, projector: [192, 64], predictor: [128], prototypes: 64, momentum: 0.98}

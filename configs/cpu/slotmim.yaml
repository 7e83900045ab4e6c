# SlotMIM on a small ViT at 32 px, in minutes on two cores.
#   vlp train cpu/slotmim data.train=shards run_dir=runs/slotmim
# docs/results.md has its score on CIFAR-10.
base: cpu/ocl
data: {crop_area: [0.3, 1.0], jitter: [0.4, 0.4, 0.4, 0.1], blur_share: 0, solarise_share: 0}
objective:
  name: slotmim
  projector: [192, 64]
  predictor: [128]
  prototypes: 64
  momentum: 0.98

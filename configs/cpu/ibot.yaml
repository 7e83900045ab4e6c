# iBOT on a small ViT at 32 px, in minutes on two cores.
#   vlp train cpu/ibot data.train=shards run_dir=runs/ibot
# docs/results.md has its score on CIFAR-10.
base: cpu/ocl
data: {crop_area: [0.3, 1.0], jitter: [0.4, 0.4, 0.4, 0.1], blur_share: 0, solarise_share: 0}
objective:
  name: ibot
  projector: [192, 64]
  prototypes: 256
  local_crops: 0
  momentum: 0.98
  teacher_temperature: [0.04, 0.04]
train: {samples: 50000}

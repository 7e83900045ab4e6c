# The tower of cpu/superclass, from scratch, taught by DINOv2-small and a head on it.
#   vlp train cpu/distil data.train=shards run_dir=runs/student
# It trains cpu/head-dinov2 first, into the run's teacher/. docs/results.md has its score.
base: cpu/superclass
data: {crop_area: [0.5, 1.0]}
objective:
  tokenizer: words
  teacher: cpu/head-dinov2
optimizer: {name: muon, lr: 4.0e-3}
train: {steps: 2600}

# The tower of cpu/superclass, from scratch, taught by DINOv2-small and a head on it.
#   vlp train cpu/distil data.train=shards run_dir=runs/student
# It trains cpu/head-dinov2 first, into the run's teacher/. docs/results.md has its score.
base: cpu/superclass
objective:
  tokenizer: words
  teacher: cpu/head-dinov2

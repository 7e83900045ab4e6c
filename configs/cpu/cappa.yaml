# CapPa from scratch on a few thousand photos, in minutes on two cores.
#   vlp train cpu/cappa data.train=shards run_dir=runs/cappa
# docs/results.md has its score on Flickr8k.
base: cpu/superclass
model:
  image:
    args: {channels: [32, 64, 128, 128]}
    size: 48
objective: {name: cappa, layers: 1, head_width: 32, context_length: 24, vocabulary: seen}
train: {steps: 800}

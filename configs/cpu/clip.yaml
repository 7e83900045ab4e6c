# CLIP from scratch on a few thousand photos, in minutes on two cores.
#   vlp train cpu/clip data.train=shards run_dir=runs/clip
# docs/results.md has its score on Flickr8k.
base: cpu/superclass
model:
  image: {size: 48}
  text: {layers: 1, width: 128, heads: 4, dropout: 0.1}
objective: {name: clip, embed_dim: 128, vocabulary: seen}
train: {steps: 800}

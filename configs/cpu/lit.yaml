# LiT on the tower of cpu/superclass, in a few minutes on two cores.
#   vlp train cpu/lit data.train=shards init_from=runs/tower run_dir=runs/lit
# docs/results.md has its score on Flickr8k.
model:
  text: {layers: 2, width: 128, heads: 4}
objective: {name: lit, embed_dim: 128, vocabulary: seen}
optimizer: {lr: 1.0e-3, warmup: 0.05, weight_decay: 0.2}
train: {steps: 800, batch_size: 256}

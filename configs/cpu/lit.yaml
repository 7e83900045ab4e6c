# LiT on the tower of cpu/superclass, in a minute on two cores.
#   vlp train cpu/lit data.train=shards init_from=runs/tower run_dir=runs/lit
# docs/results.md has its score on Flickr8k.
model:
  # A few thousand photos are soon memorised, so this has one block, dropout and strong decay.
  text: {layers: 1, width: 128, heads: 4, dropout: 0.3}
objective: {name: lit, embed_dim: 128, vocabulary: seen}
optimizer: {lr: 1.0e-3, warmup: 0.05, weight_decay: 3.0}
train: {steps: 600, batch_size: 256}

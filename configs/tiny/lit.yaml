# LiT with a two-block text tower. It runs in seconds on any captioned shards.
#   vlp train tiny/lit data.train=SHARDS init_from=runs/tiny run_dir=runs/tiny-lit
# Here runs/tiny is a run of tiny/superclass. Any other model serves too.
model:
  text: {layers: 2, width: 32, heads: 2}
objective:
  name: lit
  embed_dim: 32
optimizer: {lr: 2.0e-3, warmup: 0.1, weight_decay: 0.05}
train: {steps: 30, batch_size: 32, log_every: 1}

# The text encoder of `vlp demo`: LiT on the tower of demo/superclass.
#   vlp train demo/lit data.train=demo/shards init_from=demo/tower run_dir=demo/lit
model:
  text: {layers: 1, width: 64, heads: 2}
objective: {name: lit, embed_dim: 32, vocabulary: seen}
# Strong decay makes it compose a colour and a shape instead of memorising each pair.
optimizer: {lr: 2.0e-3, warmup: 0.1, weight_decay: 10.0}
train: {steps: 200, batch_size: 64}

# A calibrated tagger on any frozen tower, in a minute or two after its features.
#   vlp train cpu/head data.train=shards init_from=MODEL run_dir=runs/head
objective:
  name: head
  tokenizer: words
  prior_bias: true
  head_init: 0.02
optimizer: {lr: 2.0e-3, warmup: 0.1, weight_decay: 1.0}
train: {steps: 400, batch_size: 256}

# A SuperClass head on a frozen tower. It runs in seconds on any captioned shards.
#   vlp train tiny/head data.train=SHARDS init_from=runs/tiny run_dir=runs/tiny-head
objective: {name: head, tokenizer: words, least_captions: 1, adapter: {width: 32}, held_out: 0.2}
optimizer: {lr: 2.0e-3, warmup: 0.1, weight_decay: 0.05}
train: {steps: 30, batch_size: 32, log_every: 1}

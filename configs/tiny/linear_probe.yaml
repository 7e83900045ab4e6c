# A linear probe on a locked tower: runs in seconds on any labelled shards.
#   vlp train tiny/linear_probe data.train=SHARDS init_from=runs/tiny run_dir=runs/tiny-probe
objective: {name: linear_probe}
optimizer: {lr: 1.0e-2, warmup: 0.1, weight_decay: 0.0}
train: {steps: 30, batch_size: 32, log_every: 1}

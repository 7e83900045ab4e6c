# A linear probe on a locked tower. It runs in seconds on any labelled shards.
#   vlp train tiny/linear_probe data.train=SHARDS init_from=runs/tiny run_dir=runs/tiny-probe
# Here runs/tiny is a run of tiny/superclass. Any other model serves too.
objective: {name: linear_probe}
optimizer: {lr: 1.0e-2, warmup: 0.1, weight_decay: 0.0}
train: {steps: 30, batch_size: 32, log_every: 1}

# Fine-tune a tower as a classifier: runs in seconds on any labelled shards.
#   vlp train tiny/finetune data.train=SHARDS init_from=runs/tiny run_dir=runs/tiny-finetune
base: tiny/superclass
objective: {name: finetune}

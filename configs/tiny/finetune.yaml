# Fine-tune a tower as a classifier. It runs in seconds on any labelled shards.
#   vlp train tiny/finetune data.train=SHARDS init_from=runs/tiny run_dir=runs/tiny-finetune
# Here runs/tiny is a run of tiny/superclass. Any other model serves too.
base: tiny/superclass
objective: {name: finetune}

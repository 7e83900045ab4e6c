# A two-block ViT that learns a teacher's features. It runs in seconds, and needs no captions.
#   vlp train tiny/distil data.train=SHARDS objective.teacher=runs/tiny run_dir=runs/tiny-student
base: tiny/superclass
objective: {name: distil}

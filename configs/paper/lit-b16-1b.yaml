# LiT on the tower of paper/superclass-b16-1b, with its samples and settings.
#   deepspeed --hostfile hostfile --module vlp.train paper/lit-b16-1b data.train=SHARDS init_from=runs/superclass-b16-1b run_dir=runs/lit-b16-1b
# No published score of this run is recorded here.
# The authors' config reads the class token here; this keeps the pooling that was trained.
# It has not been reproduced here.
base: paper/superclass-b16-1b
model:
  image: {name: null, size: null, pooling: null}
  text: {width: 512, heads: 8, layers: 12}
objective: {name: lit, embed_dim: 512, fresh_crops: true}

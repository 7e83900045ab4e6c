# LiT on the tower of paper/superclass-l14-1b, with its samples and settings.
#   deepspeed --hostfile hostfile --module vlp.train paper/lit-l14-1b data.train=SHARDS init_from=runs/superclass-l14-1b run_dir=runs/lit-l14-1b
# No published score of this run is recorded here.
# The authors' config reads the class token here; this keeps the pooling that was trained.
# It has not been reproduced here.
base: paper/superclass-l14-1b
model:
  image: {name: null, size: null, pooling: null}
  text: {width: 768, heads: 12, layers: 12}
objective: {name: lit, embed_dim: 768, fresh_crops: true}

# LiT on the tower of paper/superclass-l16-512m, with its samples and settings.
#   deepspeed --hostfile hostfile --module vlp.train paper/lit-l16-512m data.train=SHARDS init_from=runs/superclass-l16-512m run_dir=runs/lit-l16-512m
# No published score of this run is recorded here.
# It has not been reproduced here.
base: paper/superclass-l16-512m
model:
  image: {name: null, size: null, pooling: null}
  text: {width: 768, heads: 12, layers: 12}
objective: {name: lit, embed_dim: 768, fresh_crops: true}

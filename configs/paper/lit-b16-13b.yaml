# LiT on the tower of paper/superclass-b16-13b, with its samples and settings.
#   deepspeed --hostfile hostfile --module vlp.train paper/lit-b16-13b data.train=SHARDS init_from=runs/superclass-b16-13b run_dir=runs/lit-b16-13b
# No published score of this run is recorded here.
# It has not been reproduced here.
base: paper/superclass-b16-13b
model:
  image: {name: null, size: null, pooling: null}
  text: {width: 512, heads: 8, layers: 12}
objective: {name: lit, embed_dim: 512, fresh_crops: true}

# LiT on the tower of paper/superclass-l16-13b, with its samples and settings.
#   deepspeed --hostfile hostfile --module vlp.train paper/lit-l16-13b data.train=SHARDS init_from=runs/superclass-l16-13b run_dir=runs/lit-l16-13b
# Published on ImageNet, and not checked against the paper: zero-shot 79.7%.
# It has not been reproduced here.
base: paper/superclass-l16-13b
model:
  image: {name: null, size: null, pooling: null}
  text: {width: 768, heads: 12, layers: 12}
objective: {name: lit, embed_dim: 768, fresh_crops: true}

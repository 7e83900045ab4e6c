# The CLIP baseline: ViT-B/16 with the samples and settings of paper/superclass-b16-1b.
#   deepspeed --hostfile hostfile --module vlp.train paper/clip-b16-1b data.train=SHARDS run_dir=runs/clip-b16-1b
# Published for ten times the samples: ImageNet zero-shot 73.5%.
# It has not been reproduced here.
base: paper/superclass-b16-1b
model:
  image: {pooling: own}
  text: {width: 512, heads: 8, layers: 12}
objective: {name: clip, embed_dim: 512}

# CLIP on two-block towers. It runs in seconds on any captioned shards.
#   vlp train tiny/clip data.train=SHARDS run_dir=runs/tiny
base: tiny/superclass
model:
  text: {layers: 2, width: 32, heads: 2}
objective: {name: clip, embed_dim: 32, vocabulary: seen}

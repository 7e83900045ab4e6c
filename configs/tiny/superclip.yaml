# CLIP plus SuperClass on two-block towers. It runs in seconds on any captioned shards.
#   vlp train tiny/superclip data.train=SHARDS run_dir=runs/tiny
base: tiny/clip
objective: {name: superclip, embed_dim: 32, vocabulary: seen}

# SigLIP on two-block towers. It runs in seconds on any captioned shards.
#   vlp train tiny/siglip data.train=SHARDS run_dir=runs/tiny
base: tiny/clip
objective: {name: siglip, embed_dim: 32, vocabulary: seen}

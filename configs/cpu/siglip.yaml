# SigLIP from scratch on a few thousand photos, in minutes on two cores.
#   vlp train cpu/siglip data.train=shards run_dir=runs/siglip
# docs/results.md has its score on Flickr8k.
base: cpu/clip
objective: {name: siglip, embed_dim: 128, vocabulary: seen}

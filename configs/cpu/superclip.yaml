# CLIP plus SuperClass from scratch on a few thousand photos, in minutes on two cores.
#   vlp train cpu/superclip data.train=shards run_dir=runs/superclip
# docs/results.md has its score on Flickr8k.
base: cpu/clip
objective: {name: superclip, embed_dim: 128, vocabulary: seen, prior_bias: true, head_init: 0.02}

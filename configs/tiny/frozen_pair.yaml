# Narrow MLPs on two frozen encoders, with a head. It runs in seconds on any captioned shards.
#   vlp train tiny/frozen_pair data.train=SHARDS init_from=runs/tiny run_dir=runs/tiny-pair
# It downloads the text encoder (91 MB).
base: tiny/head
model:
  text: hf:sentence-transformers/all-MiniLM-L6-v2
objective:
  name: frozen_pair
  tokenizer: words
  least_captions: 1
  adapter: {width: 32}
  pair_adapter: {width: 32}
  embed_dim: 16
  held_out: 0.2

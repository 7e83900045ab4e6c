# CapPa with a one-block decoder. It runs in seconds on any captioned shards.
#   vlp train tiny/cappa data.train=SHARDS run_dir=runs/tiny
base: tiny/superclass
objective: {name: cappa, layers: 1, head_width: 32, context_length: 24, vocabulary: seen}

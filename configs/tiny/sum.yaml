# SuperClass plus DCL on one two-block ViT. It runs in seconds on any captioned shards.
#   vlp train tiny/sum data.train=SHARDS run_dir=runs/tiny
base: tiny/superclass
objective:
  name: sum
  parts:
    superclass: {vocabulary: seen}
    dcl: {projector: [64, 32], activation: gelu}
  weights: {dcl: 0.5}

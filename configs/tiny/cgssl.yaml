# A reconstruction of CG-SSL on a two-block ViT. It runs in seconds on any shards.
#   vlp train tiny/cgssl data.train=SHARDS run_dir=runs/tiny
base: tiny/dcl
model: {image: {pooling: class}}
objective:
  name: cgssl
  projector: [64, 32]
  prototypes: 64
  local_crops: 2
  momentum: 0.9
  concept_prototypes: 32
  concept_layers: 1

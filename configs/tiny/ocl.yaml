# OCL on a two-block ViT. It runs in seconds on any shards.
#   vlp train tiny/ocl data.train=SHARDS run_dir=runs/tiny
base: tiny/dcl
model: {image: {pooling: class}}
objective: {name: ocl}

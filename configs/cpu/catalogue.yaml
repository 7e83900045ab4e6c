# Search and tags for a catalogue of up to a few thousand product photos, on two cores.
#   vlp shards build products.csv --group-column sku --out shards
#   vlp train cpu/catalogue data.train=shards run_dir=runs/catalogue
# It downloads both encoders (900 MB). docs/adapting.md walks through it.
base: cpu/frozen-pair
# It has read packages, and tells products apart far better than DINOv2 does.
init_from: hf:google/siglip-base-patch16-224
model:
  image: {size: 224, pooling: own}
objective: {held_out: 0.05, least_captions: 2}
train: {steps: 300, batch_size: 256}

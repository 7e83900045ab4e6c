# Mask R-CNN with narrow heads. It runs in seconds on any shards of COCO instances.
#   vlp train tiny/maskrcnn data.train=SHARDS init_from=runs/tiny run_dir=runs/tiny-maskrcnn
# Here runs/tiny is a run of tiny/superclass. Any other model serves too.
base: tiny/superclass
model:
  image: {size: 64}
objective:
  {name: maskrcnn, width: 8, box_width: 32, convolutions: 1, smallest_anchor: 8, proposals: 16, regions: 8, scales: [0.8, 1.25]}
train: {batch_size: 8}

# Mask R-CNN on ResNet-18 finds the shapes in synthetic scenes, in minutes on two cores.
#   python data_prep/scenes.py pictures --out scenes
#   vlp train cpu/maskrcnn-scenes data.train=scenes/train run_dir=runs/maskrcnn
#   vlp eval detect runs/maskrcnn scenes/val
# docs/results.md has its score on held-out scenes.
base: cpu/maskrcnn
data: {flip: true}
model:
  image: {size: 128}
objective: {smallest_anchor: 16, proposals: 64, regions: 32}
train: {steps: 800, batch_size: 4}

# A narrow Mask R-CNN on ResNet-18 at 320 px, for a first try of your own boxes on two cores.
#   vlp shards build instances.json --out boxes
#   vlp train cpu/maskrcnn data.train=boxes run_dir=runs/maskrcnn
# It is too short to learn photos. cpu/maskrcnn-scenes has a score on images that it never saw.
init_from: timm:resnet18.a1_in1k
data: {flip: false}
model:
  image: {size: 320}
objective:
  name: maskrcnn
  unlocked_blocks: 1
  drop_path: 0.0
  layer_decay: 0.2
  scales: [1.0, 1.0]
  width: 32
  box_width: 256
  convolutions: 2
  smallest_anchor: 12
  proposals: 300
  regions: 96
optimizer: {lr: 3.0e-3, warmup: 0.05, weight_decay: 0.01, clip_norm: 5.0}
train: {steps: 1000, batch_size: 2}

# UperNet on DINOv2-small, from a few hundred masks, in minutes on two cores.
#   vlp train cpu/upernet data.train=shards run_dir=runs/upernet
#   vlp eval segment runs/upernet camvid/images/val --masks camvid/annotations/val
# docs/results.md has its score on CamVid.
init_from: hf:facebook/dinov2-small
model:
  image: {size: 224}
objective:
  name: upernet
  width: 48
  auxiliary_width: 32
  balance: 0.6
  scales: [0.9, 1.5]
  unlocked_blocks: 1
  layer_decay: 0.1
  drop_path: 0.0
optimizer: {lr: 4.0e-3, decay: linear, warmup: 0.05, weight_decay: 0.05, betas: [0.9, 0.999], eps: 1.0e-8}
train: {steps: 300, batch_size: 4}

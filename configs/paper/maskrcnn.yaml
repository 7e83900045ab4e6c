# Mask R-CNN on COCO at 1,024 px, with ViTDet-B's settings.
#   deepspeed --hostfile hostfile --module vlp.train paper/maskrcnn init_from=MODEL data.train=coco/train run_dir=runs/maskrcnn
# It has not been reproduced here. docs/transfer.md lists how it departs from the paper.
model:
  image: {size: 1024}
objective: {name: maskrcnn}
optimizer:
  {lr: 1.0e-4, drops: [0.888887, 0.962959], warmup: 0.001356, weight_decay: 0.1, betas: [0.9, 0.999], eps: 1.0e-8}
train: {steps: 184375, batch_size: 64, micro_batch_size: 2}

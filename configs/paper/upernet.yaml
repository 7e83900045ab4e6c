# UperNet on ADE20K at 512 px, with MAE's settings for a ViT-B.
#   deepspeed --hostfile hostfile --module vlp.train paper/upernet init_from=MODEL data.train=ade20k/train run_dir=runs/upernet
# It has not been reproduced here. docs/transfer.md lists how it departs from the paper.
model:
  image: {size: 512}
objective: {name: upernet, classes: 150, ignore: 0}
optimizer:
  {lr: 1.0e-4, decay: linear, warmup: 0.009375, weight_decay: 0.05, betas: [0.9, 0.999], eps: 1.0e-8}
train: {steps: 160000, batch_size: 16}

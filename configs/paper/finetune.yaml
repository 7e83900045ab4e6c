# MAE's fine-tuning of a ViT-B on ImageNet.
#   deepspeed --hostfile hostfile --module vlp.train paper/finetune init_from=MODEL data.train=imagenet/train run_dir=runs/finetune
# It has not been reproduced here. docs/transfer.md lists how it departs from the paper.
model:
  image: {size: 224, pooling: mean, crop_fraction: 0.875}
objective: {name: finetune}
optimizer:
  {lr: 5.0e-4, lr_scaling: linear, final_lr: 1.0e-6, warmup: 0.05, weight_decay: 0.05, betas: [0.9, 0.999], eps: 1.0e-8}
train: {epochs: 100, batch_size: 1024, micro_batch_size: auto}

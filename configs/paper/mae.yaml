# MAE ViT-B/16 on ImageNet for 1,600 epochs.
#   deepspeed --hostfile hostfile --module vlp.train paper/mae data.train=SHARDS run_dir=runs/mae
# Published: linear probe 68.0%, and 83.6% after fine-tuning.
# It has not been reproduced here.
model:
  image:
    name: timm:vit_base_patch16_224.mae  # The weights are new; the tag only sets the normalisation.
    size: 224
    pooling: class
    crop_fraction: 0.875
objective: {name: mae}
optimizer:
  lr: 1.5e-4
  lr_scaling: linear
  warmup: 0.025
  weight_decay: 0.05
  betas: [0.9, 0.95]
  eps: 1.0e-8
train: {epochs: 1600, batch_size: 4096, micro_batch_size: auto}

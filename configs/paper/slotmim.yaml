# SlotMIM ViT-B/16 on ImageNet for 400 epochs.
#   deepspeed --hostfile hostfile --module vlp.train paper/slotmim data.train=SHARDS run_dir=runs/slotmim
# Published, as a reviewer read the plots: about 84% after fine-tuning, and 49 mIoU on ADE20K.
# The authors train in fp16. For COCO+ they take 800 epochs and 512 prototypes.
# It has not been reproduced here.
model:
  image:
    name: timm:vit_base_patch16_224.mae  # The weights are new; the tag only sets the normalisation.
    args: {drop_path_rate: 0.1}
    size: 224
    pooling: mean
    crop_fraction: 0.875
objective: {name: slotmim, temperature_warmup: 0.125, frozen_prototypes: 0.0075}
optimizer:
  lr: 1.5e-4
  lr_scaling: linear
  final_lr: 2.0e-6
  warmup: 0.025
  weight_decay: 0.04
  final_weight_decay: 0.4
  betas: [0.9, 0.999]
  eps: 1.0e-8
train: {epochs: 400, batch_size: 1024, micro_batch_size: auto}

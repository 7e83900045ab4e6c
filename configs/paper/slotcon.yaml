# SlotCon ResNet-50 on COCO for 800 epochs.
#   deepspeed --hostfile hostfile --module vlp.train paper/slotcon data.train=SHARDS run_dir=runs/slotcon
# Published on COCO after fine-tuning: box AP 41.0, mask AP 37.0.
# It has not been reproduced here.
model:
  image: {name: "timm:resnet50", size: 224, crop_fraction: 0.875}
objective: {name: slotcon}
optimizer: {name: lars, lr: 1.0, lr_scaling: linear, warmup: 0.00625, weight_decay: 1.0e-5}
train: {epochs: 800, batch_size: 512, micro_batch_size: auto}

# SuperClass ViT-B/16 on 128 million samples, which also learns the features of DINOv2-large.
#   deepspeed --hostfile hostfile --module vlp.train fast/distil-b16 data.train=SHARDS run_dir=runs/distil-b16
# It is unmeasured: distillation was tried only on a small tower, and this recipe has never been run.
# The teacher's features take 8 KB for each image on every machine, so it suits some tens of millions.
base: fast/superclass-b16-512m
objective:
  teacher: hf:facebook/dinov2-large
  distil: {image: {pooling: class+mean}}
train: {samples: 128_000_000, batch_size: 4096}

# SuperClass ViT-B/16 on 512 million samples of DataComp-1B.
#   deepspeed --hostfile hostfile --module vlp.train paper/superclass-b16-512m data.train=SHARDS run_dir=runs/superclass-b16-512m
# Published on ImageNet for the authors' ablation baseline: linear probe 76.0%, zero-shot 61.7%.
# It has not been reproduced here.
model:
  image: {name: "open_clip:ViT-B-16", size: 224, pooling: mean}
objective: {name: superclass, markers: true}
optimizer: {lr: 5.0e-4, warmup: 0.016, weight_decay: 0.2, betas: [0.9, 0.98], eps: 1.0e-6}
train: {samples: 512000000, batch_size: 16384, micro_batch_size: auto}

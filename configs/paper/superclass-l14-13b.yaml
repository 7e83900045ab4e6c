# SuperClass ViT-L/14 on 12.8 billion samples of DataComp-1B.
#   deepspeed --hostfile hostfile --module vlp.train paper/superclass-l14-13b data.train=SHARDS run_dir=runs/superclass-l14-13b
# This is the only config of that length in the authors' repository. Their replies give the linear
# probe of 85.0% on ImageNet to ViT-L/16, which is paper/superclass-l16-13b.
# It has not been reproduced here.
base: paper/superclass-l14-1b
data: {crop_area: [0.4, 1.0], jitter: [0.32, 0.32, 0.32, 0.08], jitter_share: 0.8, grey_share: 0.2}
optimizer: {lr: 1.0e-3, warmup: 0.0704, betas: [0.9, 0.95]}
train: {samples: 12800000000, batch_size: 90112}

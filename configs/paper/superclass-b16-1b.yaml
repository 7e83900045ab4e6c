# SuperClass ViT-B/16 on 1.28 billion samples of DataComp-1B.
#   deepspeed --hostfile hostfile --module vlp.train paper/superclass-b16-1b data.train=SHARDS run_dir=runs/superclass-b16-1b
# No published score of this run is recorded here.
# It has not been reproduced here.
base: paper/superclass-b16-512m
optimizer: {warmup: 0.0064}
train: {samples: 1280000000}

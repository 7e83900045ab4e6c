# SuperClass ViT-B/16 on 128 million samples of DataComp-1B.
#   deepspeed --hostfile hostfile --module vlp.train paper/superclass-b16-128m data.train=SHARDS run_dir=runs/superclass-b16-128m
# No published score of this run is recorded here.
# Its settings are not published; these are those of the run on 512 million.
# It has not been reproduced here.
base: paper/superclass-b16-512m
optimizer: {warmup: 0.064}
train: {samples: 128000000}

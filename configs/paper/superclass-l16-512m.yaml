# SuperClass ViT-L/16 on 512 million samples of DataComp-1B.
#   deepspeed --hostfile hostfile --module vlp.train paper/superclass-l16-512m data.train=SHARDS run_dir=runs/superclass-l16-512m
# No published score of this run is recorded here.
# It has not been reproduced here.
base: paper/superclass-b16-512m
model: {image: "open_clip:ViT-L-16"}

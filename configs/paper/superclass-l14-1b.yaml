# SuperClass ViT-L/14 on 1.28 billion samples of DataComp-1B.
#   deepspeed --hostfile hostfile --module vlp.train paper/superclass-l14-1b data.train=SHARDS run_dir=runs/superclass-l14-1b
# No published score of this run is recorded here.
# It has not been reproduced here.
base: paper/superclass-b16-1b
model: {image: "open_clip:ViT-L-14"}

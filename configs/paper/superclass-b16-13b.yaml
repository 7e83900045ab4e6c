# SuperClass ViT-B/16 on 12.8 billion samples of DataComp-1B.
#   deepspeed --hostfile hostfile --module vlp.train paper/superclass-b16-13b data.train=SHARDS run_dir=runs/superclass-b16-13b
# Published on ImageNet, and not checked against the paper: linear probe 80.2%.
# Its settings are not published; these are ViT-L/14's.
# It has not been reproduced here.
base: paper/superclass-l14-13b
model: {image: "open_clip:ViT-B-16"}

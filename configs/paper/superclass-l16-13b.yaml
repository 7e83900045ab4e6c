# SuperClass ViT-L/16 on 12.8 billion samples of DataComp-1B.
#   deepspeed --hostfile hostfile --module vlp.train paper/superclass-l16-13b data.train=SHARDS run_dir=runs/superclass-l16-13b
# The authors' replies give a linear probe of 85.0% on ImageNet to ViT-L/16, against CLIP's 83.9%.
# Their repository has only an L/14 config at this length, and these are its settings.
# It has not been reproduced here.
base: paper/superclass-l14-13b
model: {image: "open_clip:ViT-L-16"}

# SuperClass ViT-B/16 on captions with LaCLIP's four rewrites, each as likely as the original.
#   deepspeed --hostfile hostfile --module vlp.train paper/superclass-rewrites data.train=SHARDS run_dir=runs/superclass-rewrites
# Build the shards with --rewrites. Published on ImageNet: the rewrites add 1.9 points to the linear
# probe and 1.6 to zero-shot. That run's length is not recorded here; this is the ablations'.
# It has not been reproduced here.
base: paper/superclass-b16-512m
data: {caption_weights: {original: 1, rewrites: 4}}

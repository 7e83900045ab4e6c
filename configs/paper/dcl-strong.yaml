# DCL ResNet-50 on ImageNet for 200 epochs, with the authors' stronger augmentation.
#   deepspeed --hostfile hostfile --module vlp.train paper/dcl-strong data.train=SHARDS run_dir=runs/dcl-strong
# Published: linear probe 68.2%. That these views are BYOL's has not been checked against the paper.
# It has not been reproduced here.
base: paper/dcl
objective: {asymmetric_views: true}

# MoCo v2 ResNet-50 with DCL's loss, on ImageNet-100 for 200 epochs.
#   deepspeed --hostfile hostfile --module vlp.train paper/moco-dcl-imagenet100 data.train=SHARDS run_dir=runs/moco-dcl-imagenet100
# No published score of this run is recorded here.
# The settings are MoCo's, and have not been checked against DCL's paper. Vary objective.queue, and
# add objective.decoupled=false for the baseline. data_prep/imagenet.py --subset-100 makes the shards.
# It has not been reproduced here.
base: paper/moco
objective: {decoupled: true}
train: {epochs: 200}

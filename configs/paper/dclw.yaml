# DCLW ResNet-50 on ImageNet for 100 epochs, with the settings of Lightly's benchmark.
#   deepspeed --hostfile hostfile --module vlp.train paper/dclw data.train=SHARDS run_dir=runs/dclw
# Published there: linear probe 64.5%. Lightly weighs the pairs within each device's batch, and this
# recipe weighs them within the global batch.
# It has not been reproduced here.
base: paper/simclr
objective: {name: dclw}

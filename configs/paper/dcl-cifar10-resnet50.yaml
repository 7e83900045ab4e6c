# DCL ResNet-50 with the CIFAR stem, on CIFAR-10 for 200 epochs.
#   deepspeed --hostfile hostfile --module vlp.train paper/dcl-cifar10-resnet50 data.train=SHARDS run_dir=runs/dcl-cifar10-resnet50
# Published at batches of 32, 128 and 512: kNN 86.1%, 89.9% and 90.3%, against SimCLR's 82.2%, 88.5%
# and 89.1%. The settings are those of paper/dcl-cifar10.
# It has not been reproduced here.
base: paper/dcl-cifar10
model:
  image: {name: "timm:resnet50", args: {cifar_stem: true}, size: 32}

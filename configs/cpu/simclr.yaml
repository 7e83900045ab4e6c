# SimCLR on a narrow ResNet at 32 px, in minutes on two cores.
#   vlp train cpu/simclr data.train=shards run_dir=runs/simclr
# docs/results.md has its score on CIFAR-10.
base: cpu/dcl
objective: {name: simclr, projector: [256, 64], temperature: 0.2}

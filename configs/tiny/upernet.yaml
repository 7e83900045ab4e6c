# UperNet with a narrow decoder and no BatchNorm. It runs in seconds on any shards with masks.
#   vlp train tiny/upernet data.train=SHARDS init_from=runs/tiny run_dir=runs/tiny-upernet
# Here runs/tiny is a run of tiny/superclass. Any other model serves too.
base: tiny/superclass
objective: {name: upernet, width: 16, auxiliary_width: 8, dropout: 0.0, batch_norm: false}
train: {batch_size: 16}

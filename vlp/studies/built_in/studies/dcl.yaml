# DCL against SimCLR at three batch sizes, at equal samples seen.
#   vlp sweep dcl --out DIR data.train=SHARDS eval.train=SHARDS eval.data=DATA
overrides:
  - eval.task=knn
  - engine.name=torch
  - train.samples=25600
  # That is cpu/dcl's rate at its batch of 128.
  - optimizer.lr=4.24e-3
  - optimizer.lr_scaling=sqrt
seeds: [0, 1, 2]
columns: [top1]
rows:
  SimCLR, batch 8: [cpu/simclr, train.batch_size=8]
  DCL, batch 8: [cpu/dcl, train.batch_size=8]
  SimCLR, batch 32: [cpu/simclr, train.batch_size=32]
  DCL, batch 32: [cpu/dcl, train.batch_size=32]
  SimCLR, batch 256: [cpu/simclr, train.batch_size=256]
  DCL, batch 256: [cpu/dcl, train.batch_size=256]

# fast/superclass with each candidate speed-up left out in turn, at about equal training time.
#   vlp sweep fast --out DIR data.train=SHARDS eval.data=DATA
overrides: [train.steps=120, optimizer.name=muon, optimizer.lr=2e-3, engine.name=torch]
seeds: [0, 1]
columns: [text_to_image_r10, minutes]
rows:
  every switch: [fast/superclass, train.checkpoint_every=8, train.keep_checkpoints=5]
  bias from 0: [fast/superclass, objective.prior_bias=false]
  every token in the head: [fast/superclass, objective.vocabulary=full, train.steps=95]
  AdamW: [fast/superclass, optimizer.name=adamw, optimizer.lr=1e-3, train.steps=160]
  every patch: [fast/superclass, model.image.args.patch_dropout=0, train.steps=80]
  64 px throughout: [fast/superclass, train.first_sizes=null, train.steps=55]

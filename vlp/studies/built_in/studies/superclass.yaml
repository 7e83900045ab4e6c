# SuperClass's losses and labels, and CLIP, on one tower at equal samples seen.
#   vlp sweep superclass --out DIR data.train=SHARDS eval.data=DATA
overrides: [model.image.size=32, train.steps=500, engine.name=torch]
seeds: [0, 1]
columns: [text_to_image_r10, image_to_text_r10]
rows:
  softmax, online IDF: [cpu/superclass]
  softmax, offline IDF: [cpu/superclass, objective.idf=offline]
  softmax, no IDF: [cpu/superclass, objective.idf=off]
  BCE: [cpu/superclass, objective.loss=bce]
  soft margin: [cpu/superclass, objective.loss=soft_margin]
  ASL: [cpu/superclass, objective.loss=asl]
  two-way: [cpu/superclass, objective.loss=two_way]
  softmax, no stop words: [cpu/superclass, objective.stop_words=english]
  softmax, WordNet nouns: [cpu/superclass, objective.tokenizer=wordnet]
  CLIP: [cpu/clip]

# SuperClass ViT-B/16 with 40,000 WordNet nouns in place of subwords: the word-level baseline.
#   deepspeed --hostfile hostfile --module vlp.train paper/superclass-words data.train=SHARDS run_dir=runs/superclass-words
# Published: subwords overtake these labels as the model grows. They are chosen by CatLIP's rule.
# It has not been reproduced here.
base: paper/superclass-b16-512m
objective: {tokenizer: wordnet, most_nouns: 40000, markers: false}

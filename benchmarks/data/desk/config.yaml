# The runs of docs/figures.md, "Does retrieval help?". Add data.train and data.valid.
data:
  valid_pairs: 48
retriever:
  shards: 1
g1:
  max_examples: 768
  batch_size: 12
  frozen_layers: 2
joint:
  max_examples: 768
  batch_size: 12
  frozen_layers: 2
  rounds: 2
decoding:
  max_tokens: 64

# The whole pipeline on the bundled, model-written sample: a few minutes on two cores.
data:
  train: reg:sample
  valid_pairs: 32
g1:
  epochs: 1
  batch_size: 16
joint:
  max_examples: 256
  batch_size: 16
  rounds: 1
decoding:
  candidates: 6
  requested_min_tokens: 4
  guard_sentiment: true
  courtesies: true
serve:
  exemplar_text: true  # the sample holds no real person's words

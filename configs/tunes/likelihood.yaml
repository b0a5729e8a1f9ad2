# More training on true replies: those that the run holds, or data.train.
data:
  max_pairs: 12000
  valid_pairs: 128
tune:
  method: likelihood
  max_examples: 4800
  batch_size: 24
  learning_rate: 0.0001

# For GPUs: add workers=N to use N of them. G2 is a larger model than G1. Never run on a GPU so far.
device: gpu
data:
  train: empatheticdialogues:train
  valid_pairs: 1024
g1:
  epochs: 2
  batch_size: 64
  train_embeddings: true
joint:
  model: google/flan-t5-base
  epochs: 3
  batch_size: 64
  rounds: 6
  train_embeddings: true
checkpoint_steps: 500
decoding:
  min_tokens: 13  # brings replies near the length of the human ones; chosen on valid

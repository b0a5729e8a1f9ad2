# The reference run: all of EmpatheticDialogues in the index, within 90 minutes on two cores.
data:
  train: empatheticdialogues:train
g1:
  max_examples: 24000
joint:
  max_examples: 4096
  rounds: 2
checkpoint_steps: 125
decoding:
  min_tokens: 13  # brings replies near the length of the human ones; chosen on valid

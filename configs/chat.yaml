# A chat model on one GPU of 16 GB or more, by LoRA. Never run on a GPU so far; docs/training.md has the arithmetic.
device: gpu
data:
  train: empatheticdialogues:train
  valid_pairs: 1024
prompt:
  context_tokens: 256
  reply_tokens: 96
g1:
  model: Qwen/Qwen3-1.7B
  lora_rank: 16
  learning_rate: 2.0e-4
  gradient_checkpointing: true
  gradient_accumulation: 2
joint:
  lora_rank: 16
  learning_rate: 1.0e-4
  gradient_checkpointing: true
  gradient_accumulation: 2
  rounds: 4
checkpoint_steps: 250
decoding:
  engine: torch  # batches a chat model's prompts whatever their lengths, which a GPU needs
  max_tokens: 96

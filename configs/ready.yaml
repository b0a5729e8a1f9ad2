# The ready-made run's settings. `reg train ready --out RUN data.train=FILE` goes on from its generator, by LoRA.
data:
  train: reg:exemplars
  valid_pairs: 64
prompt:
  instruction: Listen well.
  context_tokens: 512
  planned_levels: false
  exemplars: 1
  exemplar_tokens: 64
  exemplar_message_tokens: 40
  passage_titles: true
  passage_tokens: 128
  reply_tokens: 96
retriever:
  shards: 1
g1:
  model: reg:ready
  lora_rank: 8
  frozen_layers: 12
  max_examples: 512
  batch_size: 8
  learning_rate: 3.0e-4
joint:
  lora_rank: 8
  frozen_layers: 12
  max_examples: 256
  batch_size: 8
  learning_rate: 2.0e-4
  rounds: 1
  teacher: none
checkpoint_steps: 16
decoding:
  min_tokens: 4
  max_tokens: 96
  no_repeat_tokens: 0
  requested_candidates: 4
  guard_sentiment: true
rerank:
  empathy: 1
  consensus: 0
  context: 0
  length: 0
  levels: 4
  order: 0.1
search:
  query: question
  min_need: 0.1
  passages: 3
  quotes: 3
  notice: ""  # quoting says so
llm:
  exemplars: 0  # these hold nothing that an LLM lacks, and a small one takes their details for the user's
serve:
  batch_size: 8
  exemplar_text: true  # they hold no real person's words

# Reranking weights from filled rating sheets. Nothing else is trained.
data:
  max_pairs: 1000
  valid_pairs: 64
tune:
  method: ratings

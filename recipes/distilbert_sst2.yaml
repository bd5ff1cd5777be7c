# DistilBERT at 80% zeros: pruned in one shot by Fisher scores, then fine-tuned on SST-2 with its zeros kept.
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
# SST-2's test labels are not public, so its validation split is the test.
data: {name: stanfordnlp/sst2, input: sentence, test_split: validation, max_train_size: 19200}
training:
  num_train_epochs: 1
  per_device_train_batch_size: 64
  learning_rate: 1e-4
  warmup_steps: 20
  train_sampling_strategy: group_by_length
  logging_steps: 25
pruning: {method: fisher, structure: weight, sparsity: 0.8, layout: compact}

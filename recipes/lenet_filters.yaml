# IMP on LeNet's filters, down to 1 and 4. The search stops early if a round loses two points of validation accuracy.
model: {model_type: hf_prune_lenet}
data: {name: ylecun/mnist, input: image, validation_size: 5000, shift: 1}
training:
  num_train_epochs: 8
  per_device_train_batch_size: 128
  learning_rate: 3e-3
  weight_decay: 0.05
  lr_scheduler_type: cosine
  eval_strategy: epoch
  logging_steps: 100
pruning:
  method: imp
  structure: unit
  target_modules: [conv1, conv2]
  sparsity: 0.926
  rounds: 7
  rewind: lr
  metric: accuracy
  max_drop: 0.02
finetune: {num_train_epochs: 25}
runs:
  dense: {pruning: null, finetune: null}
  run: {}

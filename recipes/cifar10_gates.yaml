# Learned gates on a CIFAR-10 MLP: three penalties and a target, beside the dense network and the recipe as first published.
model: {model_type: hf_prune_mlp}
data: {name: uoft-cs/cifar10, input: img, validation_size: 2000, flip: true, shift: 4}
training:
  num_train_epochs: 30
  per_device_train_batch_size: 128
  learning_rate: 1e-3
  weight_decay: 0.05
  lr_scheduler_type: cosine
  max_grad_norm: 0
  logging_strategy: epoch
pruning: {method: gate, l1: 10, layout: compact}
runs:
  dense: {pruning: null}
  l1-3: {pruning.l1: 3}
  l1-10: {pruning.l1: 10}
  l1-30: {pruning.l1: 30}
  target-96: {pruning: {method: gate, sparsity: 0.96, layout: compact}}
  published:
    pruning: {method: gate, l1: 5e-3, own_group: false, keep_outputs: false}
    coupled_decay: true
    training.weight_decay: 1e-4

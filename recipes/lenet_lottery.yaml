# The classic lottery ticket: prune LeNet's weights in rounds, rewind to initialisation, and train both controls.
model: {model_type: hf_prune_lenet}
data: {name: ylecun/mnist, input: image, validation_size: 5000}
training:
  num_train_epochs: 5
  per_device_train_batch_size: 128
  learning_rate: 2e-3
  lr_scheduler_type: cosine
  logging_steps: 100
pruning: {method: imp, sparsity: 0.9, rounds: 4, rewind: init, layout: compact}
controls: [reinit, random]
seeds: [0, 1, 2]
runs:
  dense: {pruning: null, training.num_train_epochs: 1}
  ticket: {}

# Train LeNet, then remove its filters in one shot, by magnitude and at random, from 0 to 90%.
model: {model_type: hf_prune_lenet}
data: {name: ylecun/mnist, input: image}
training:
  num_train_epochs: 2
  per_device_train_batch_size: 128
  learning_rate: 2e-3
  lr_scheduler_type: cosine
  logging_steps: 100
pruning: {structure: unit, scope: layer, target_modules: [conv1, conv2]}
sweep:
  methods: {magnitude: {}, random: {}}
  sparsities: [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
  budget: {accuracy: 1%}

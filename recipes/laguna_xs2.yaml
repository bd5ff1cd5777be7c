# The published HEAPr experiment on Laguna-XS.2, with Fisher beside it.
# NOT YET RUN AT FULL SIZE: it has been tested only on a tiny Laguna with random weights.
# The amounts of data are the published ones. The texts are ours: the default mix, and C4 for the loss.
model: poolside/Laguna-XS.2
pruning: {structure: unit, calibration_samples: 128, calibration_length: 2048}
evaluation:
  texts:
    C4: {data: allenai/c4, name: en, split: validation}
  samples: 1024
  length: 4096
runs:
  loss:
    sweep:
      methods:
        heapr-groups: {method: heapr}
        heapr-atoms: {method: heapr, group_size: 1}
        fisher: {}
        random: {}
      sparsities: [10%, 20%, 25%, 40%]
  tasks:
    evaluation.texts: null
    evaluation.tasks:
      mmlu: {}
      mmlu_stem: {}
      gsm8k_cot: {limit: 132}
    sweep:
      methods:
        heapr-groups: {method: heapr}
        fisher: {}
      sparsities: [10%, 20%, 25%]

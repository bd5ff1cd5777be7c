# The granite MoE: a sweep of methods and sparsities; the default at 25%, healed; and 25% for a model that does maths.
model: ibm-granite/granite-3.1-1b-a400m-instruct
evaluation:
  texts:
    WikiText: {data: Salesforce/wikitext, name: wikitext-2-raw-v1, split: test}
    C4: {data: allenai/c4, name: en, split: validation}
    GSM8K: {data: openai/gsm8k, name: main, split: test, template: "Q: {question} A: {answer}"}
  timed_tokens: 64
runs:
  sweep:
    pruning.calibration_samples: 64
    evaluation.samples: 4
    sweep:
      methods:
        fisher: {}
        heapr-groups: {method: heapr}
        heapr-atoms: {method: heapr, group_size: 1}
        random: {structure: unit}
      sparsities: [10%, 20%, 25%, 40%]
      budget: {kl: 0.6}
  fisher-25:
    pruning.method: fisher
    pruning.sparsity: 25%
    heal: {}
    evaluation.samples: {WikiText: 16, C4: 8, GSM8K: 8}
    evaluation.tasks:
      gsm8k_cot: {limit: 400}
      mmlu: {sample: 200}
  maths-25:
    pruning.method: fisher
    pruning.sparsity: 25%
    pruning.calibration_samples: 64
    calibration:
      - {data: openai/gsm8k, name: main, template: "Q: {question}\nA: {answer}\n\n", weight: 15}
      - {data: allenai/c4, name: en, weight: 1}
    evaluation.samples: {WikiText: 16, C4: 8, GSM8K: 8}
    evaluation.tasks:
      gsm8k_cot: {limit: 400}

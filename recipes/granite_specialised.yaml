# Specialise a mixture of experts to maths, for llama.cpp. The card shows what that costs on prose and code.
model: ibm-granite/granite-3.1-1b-a400m-instruct
pruning: {method: fisher, sparsity: 44%, quantizer: gguf, calibration_samples: 64}
calibration:
  - {data: openai/gsm8k, name: main, template: "Q: {question} A: {answer}"}
heal: {samples: 256, length: 64}  # short chunks show it many first tokens, on which granite is fragile
evaluation:
  texts:
    maths: {data: openai/gsm8k, name: main, split: test, template: "Q: {question} A: {answer}"}
    Wikipedia: {data: Salesforce/wikitext, name: wikitext-2-raw-v1, split: test}
    web text: {data: allenai/c4, name: en, split: validation}
    code: {data: google-research-datasets/mbpp, name: full, split: test, template: "{text}\n{code}"}
  samples: 4
  speed: false
runs:
  granite-maths: {}

# A tagger at a quarter of its FLOPs, healed, and measured by its entity F1.
# It reads a folder with a train and a test or validation file of words with tags, such as WikiGold's:
#   hf-prune run bert_ner calibration=FOLDER evaluation.labelled=FOLDER
model: dslim/bert-base-NER
calibration: ./wikigold
pruning: {method: fisher, flops: 0.25}
# Healing needs far more text than WikiGold has, and no tags. Any text like that which the tagger will read serves.
heal:
  minutes: 20
  length: 64
  data:
    - {data: Salesforce/wikitext, name: wikitext-2-raw-v1, split: validation}
    - {data: Salesforce/wikitext, name: wikitext-2-raw-v1, split: test}
evaluation:
  labelled: ./wikigold

# A tagger at a quarter of its FLOPs, healed, and measured by its entity F1.
# It reads a folder with a train and a test or validation file of words with tags, such as WikiGold's:
#   hf-prune run bert_ner calibration=FOLDER evaluation.labelled=FOLDER
model: dslim/bert-base-NER
calibration: ./wikigold
pruning: {method: fisher, flops: 0.25}
heal: {minutes: 10}
evaluation:
  labelled: ./wikigold

# A tagger at a quarter of its FLOPs, healed, and measured by its entity F1.
# It reads a folder with a train and a test or validation file of words with tags, such as WikiGold's, and a file of
# plain sentences to heal on:
#   hf-prune run bert_ner calibration=FOLDER evaluation.labelled=FOLDER heal.data=FILE
model: dslim/bert-base-NER
calibration: ./wikigold
pruning: {method: fisher, flops: 0.25}
heal: {minutes: 20, data: ./sentences.txt}
evaluation:
  labelled: ./wikigold

# A sentence embedder at half its FLOPs, healed, and measured by its neighbours and its correlation with STS-B's scores.
# Sentences from more sources keep more neighbours:
#   hf-prune run minilm_embedder calibration=FILE
model: sentence-transformers/all-MiniLM-L6-v2
calibration: {data: sentence-transformers/stsb, split: train}
pruning: {method: fisher, flops: 0.5}
heal: {minutes: 20}
evaluation:
  labelled: {data: sentence-transformers/stsb, split: validation}

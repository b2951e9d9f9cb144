kind: classification

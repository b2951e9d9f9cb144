kind: kfold
folds: 5
fold: 0

# @package _global_
# Bracketed trees, one a line: a file, or a folder with train.txt, dev.txt and test.txt.
data:
  _target_: exptrain.data.trees.read
  path: ???
  val_path: null
  test_path: null
  lowercase: true
  min_count: 1
  encoding: null
  source: null

task:
  step: exptrain.tasks.trees.step

"""`loader.autobatch`: a model that takes one sample at a time runs unchanged, and like calls are made as one.

The samples of a batch run side by side (turns.py). A call of a module is not made but recorded (recorder.py), and
returns a placeholder (pending.py). When every sample needs a value or has ended, the calls are made, in groups
(agenda.py, joining.py). Whatever goes wrong in that, batcher.py takes the samples again, one at a time.
"""

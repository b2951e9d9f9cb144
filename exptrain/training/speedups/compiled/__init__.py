"""The compiled step: forward pass, loss and backward pass as one native program, in place of `Gradients.compute`.

choice.py says whether a run gets one. Before the fork, capture.py has Dynamo take down the loss, backward.py adds the
backward pass, library.py compiles that or finds it on disk, and prepare.py compares it with eager code. The ranks
call it through gradients.py, or for several steps at a time through steady.py.
"""

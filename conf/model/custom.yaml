# Any nn.Module: model._target_=mine.Net model.width=64
_target_: ???

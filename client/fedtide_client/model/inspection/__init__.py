"""Finds out by experiment what a user's model, loss or metric does. Each trial returns a `Finding`.

layout.try_model                  which tensors training changes
batch_sizes.for_evaluation        how a data set may be split, for `WholeSet` to measure it exactly
batch_sizes.for_full_batch        whether one step may take its examples in chunks
classes.ClassNeeds.unmet          which metrics need a class that a data set lacks
independence                      whether each example has a gradient of its own, as DP-SGD needs

Add no more trials. A new kind of model works through a declaration or an own loop, or is refused by name.
"""

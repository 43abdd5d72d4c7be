"""Runs models compiled by Ingot.

>>> model = ingot.load("out/bert")
>>> hidden = model.encode(input_ids, attention_mask)
"""

from ._library import Error, Fault
from ._model import Entry, GraphBudget, Model, Statistics, load
from ._tensors import Port

__all__ = ["Entry", "Error", "Fault", "GraphBudget", "Model", "Port", "Statistics", "load"]

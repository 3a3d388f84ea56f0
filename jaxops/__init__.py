"""Exact, fast counting, histograms, quantiles, unique, runs and grouping for JAX."""

from jaxops._core.validation import RangeError
from jaxops._ops.comparison import (
    equal,
    greater_equal,
    greater_than,
    less_equal,
    less_than,
    not_equal,
)
from jaxops._ops.counting import bincount, joint_count, number_count
from jaxops._ops.grouping import AlignedGroups, Groups, align_groups, group_by
from jaxops._ops.histograms import histogram, histogram_bin_edges, histogram_bin_index, histogramdd
from jaxops._ops.masks import Selection, masked_select, nonzero
from jaxops._ops.one_hot import one_hot
from jaxops._ops.quantile import median, quantile
from jaxops._ops.runs import Runs, run_length_decode, run_length_encode, unique_consecutive
from jaxops._ops.segments import segment_reduce
from jaxops._ops.streaming import StreamingHistogram
from jaxops._ops.tally import Tally
from jaxops._ops.unique import Unique, unique, unique_all

__version__ = "0.3.0.dev0"

__all__ = [
    "AlignedGroups",
    "Groups",
    "RangeError",
    "Runs",
    "Selection",
    "StreamingHistogram",
    "Tally",
    "Unique",
    "align_groups",
    "bincount",
    "equal",
    "greater_equal",
    "greater_than",
    "group_by",
    "histogram",
    "histogram_bin_edges",
    "histogram_bin_index",
    "histogramdd",
    "joint_count",
    "less_equal",
    "less_than",
    "masked_select",
    "median",
    "nonzero",
    "not_equal",
    "number_count",
    "one_hot",
    "quantile",
    "run_length_decode",
    "run_length_encode",
    "segment_reduce",
    "unique",
    "unique_all",
    "unique_consecutive",
]

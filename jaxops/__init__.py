"""Exact, fast counting, histograms, quantiles, top-k, sorting, runs and grouping for JAX."""

import sys

from jaxops import tree
from jaxops._core.validation import RangeError
from jaxops._ops.comparison.api import (
    equal,
    greater_equal,
    greater_than,
    less_equal,
    less_than,
    not_equal,
)
from jaxops._ops.counting.api import bincount, joint_count, number_count
from jaxops._ops.grouping.api import AlignedGroups, Groups, align_groups, group_by
from jaxops._ops.histograms.api import (
    histogram,
    histogram_bin_edges,
    histogram_bin_index,
    histogramdd,
)
from jaxops._ops.lookup.api import index_of, isin, searchsorted
from jaxops._ops.nonzero.api import Selection, masked_select, nonzero
from jaxops._ops.one_hot.api import one_hot
from jaxops._ops.quantiles.api import median, quantile, segment_quantile
from jaxops._ops.runs.api import Runs, run_length_decode, run_length_encode, unique_consecutive
from jaxops._ops.segments.api import segment_reduce
from jaxops._ops.sorting.api import argsort, sort
from jaxops._ops.top_k.api import TopK, kth_value, top_k, top_p_threshold
from jaxops._ops.totals.streaming_api import StreamingHistogram
from jaxops._ops.totals.tally_api import Tally
from jaxops._ops.unique.api import Unique, unique, unique_all

__version__ = "0.3.0"

# A pickle names the module of each class. These are the modules in pickles of version 0.2.0.
sys.modules.update(
    {f"jaxops._ops.{x}": sys.modules[__name__] for x in ("masks", "streaming", "tally")}
)
for _class in (AlignedGroups, Groups, Runs, Unique):
    setattr(sys.modules[_class.__module__.removesuffix(".api")], _class.__name__, _class)

__all__ = [
    "AlignedGroups",
    "Groups",
    "RangeError",
    "Runs",
    "Selection",
    "StreamingHistogram",
    "Tally",
    "TopK",
    "Unique",
    "align_groups",
    "argsort",
    "bincount",
    "equal",
    "greater_equal",
    "greater_than",
    "group_by",
    "histogram",
    "histogram_bin_edges",
    "histogram_bin_index",
    "histogramdd",
    "index_of",
    "isin",
    "joint_count",
    "kth_value",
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
    "searchsorted",
    "segment_quantile",
    "segment_reduce",
    "sort",
    "top_k",
    "top_p_threshold",
    "tree",
    "unique",
    "unique_all",
    "unique_consecutive",
]

"""The benchmark cases. Each module here is a family, and defines any of these lists of `Case`:

HEADLINE_CASES      timed on the CPU, and plotted
CPU_CASES           timed on the CPU
GPU_HEADLINE_CASES  timed first on the GPU
GPU_CASES           timed on the GPU
TUNING_CASES        timed on the GPU with each variant of a kernel's config
SANITIZER_CASES     small, ragged inputs that reach each kernel: run on the GPU under
                    compute-sanitizer, and as DLPack views at an offset
"""

import importlib
import pkgutil
import re

FAMILIES = [module.name for module in pkgutil.iter_modules(__path__)]


def add_selection_arguments(parser):
    parser.add_argument("--family", nargs="+", default=FAMILIES, choices=FAMILIES)
    parser.add_argument("--only", default="", help="a regular expression that selects case labels")


def select_cases(list_name, families=FAMILIES, pattern=""):
    """Returns the cases in the list `list_name` of `families` whose label matches `pattern`."""
    modules = (importlib.import_module(f"{__name__}.{family}") for family in families)
    cases = (case for module in modules for case in getattr(module, list_name, ()))
    return [case for case in cases if re.search(pattern, case.label)]

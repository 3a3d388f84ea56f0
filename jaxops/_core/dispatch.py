"""Selects and logs every algorithm: a GPU kernel, or one of an op's compositions in XLA."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jaxops._core.operation import Target
from jaxops._core.validation import validate_choice
from pallas_kernels.gpu_spec import H100
from pallas_kernels.kernel import Kernel

IMPLEMENTATION_NAMES = ("auto", "xla", "triton", "triton-interpret", "mosaic")
_logger = logging.getLogger("jaxops")
DEFAULT_IMPLEMENTATION = validate_choice(
    "jaxops: JAXOPS_IMPLEMENTATION",
    os.environ.get("JAXOPS_IMPLEMENTATION") or "auto",
    IMPLEMENTATION_NAMES,
)


class ImplementationRequest(NamedTuple):
    op: str
    name: str
    is_keyword: bool  # a kernel requested by keyword never falls back to XLA
    kernel: Kernel | None = None  # replaces the family's kernel of its type, to change the config


def create_request(op: str, implementation: str | Kernel | None) -> ImplementationRequest:
    """Validates an op's `implementation`. Tests and benchmarks may pass a configured `Kernel`."""
    if implementation is None:
        return ImplementationRequest(op, DEFAULT_IMPLEMENTATION, False)
    if not isinstance(implementation, str) and isinstance(implementation, Kernel):
        return ImplementationRequest(op, implementation.name, True, implementation)
    name = validate_choice(f"{op}: `implementation`", implementation, IMPLEMENTATION_NAMES)
    return ImplementationRequest(op, name, True)


def get_unavailable_reason[P, R](kernel: Kernel[P, R], target: Target) -> str | None:
    if not kernel.requires_gpu:
        return kernel.get_unavailable_reason(H100)
    reason = kernel.get_unavailable_reason(target.gpu or H100)
    return reason or (None if target.platform == "cuda" else "it needs an NVIDIA GPU")


def _select_requested[P, R](
    candidates: Sequence[Kernel[P, R]], problem: P, target: Target, request: ImplementationRequest
) -> tuple[Kernel[P, R] | None, str]:
    """Returns one of `candidates`, which are in order of preference, or None for XLA; and why."""
    if request.name == "xla":
        return None, "requested"
    if request.name == "auto":
        return _select_fastest(candidates, problem, target)
    kernel = next((k for k in candidates if k.name == request.name), None)
    if type(request.kernel) is type(kernel):
        kernel = request.kernel
    unavailable_reason = kernel and get_unavailable_reason(kernel, target)
    if kernel is None:
        reason: str | None = "this op has no such kernel"
    elif not target.has_static_shapes:
        reason = "it needs static shapes"
    else:
        reason = unavailable_reason or kernel.get_unsupported_reason(problem, target.gpu or H100)
    if reason and (unavailable_reason or request.is_keyword):
        raise ValueError(
            f"{request.op}: `implementation` got {request.name!r}, which cannot run: {reason}. "
            "Use 'auto' or 'xla'."
        )
    return (None, reason) if reason else (kernel, "requested")


def _select_fastest[P, R](
    candidates: Sequence[Kernel[P, R]], problem: P, target: Target
) -> tuple[Kernel[P, R] | None, str]:
    if target.gpu is None:
        return None, f"no NVIDIA GPU is known; the platform is {target.platform}"
    if not target.is_unpartitioned:
        return None, "only XLA's own operations can be partitioned here"
    reasons = []
    for kernel in filter(lambda k: k.requires_gpu, candidates):
        reason = (
            kernel.get_unavailable_reason(target.gpu)
            or kernel.get_unsupported_reason(problem, target.gpu)
            or kernel.get_slowdown_reason(problem, target.gpu)
        )
        if reason is None:
            return kernel, "the fastest for this input"
        reasons.append(f"{kernel.name}: {reason}")
    return None, "; ".join(reasons)


class Algorithm[R](NamedTuple):
    name: str  # a kernel's name, or "xla/" and the method
    run: Callable[[], R]
    is_applicable: bool = True
    reason: str | None = None  # why it is applicable, or is not


def select_kernel[P, R, T](
    candidates: Sequence[Kernel[P, R]],
    problem: P,
    target: Target,
    request: ImplementationRequest,
    convert_result: Callable[[R], T],
) -> Algorithm[T]:
    """The algorithm that runs one of `candidates`. It is not applicable if XLA should run."""
    kernel, reason = _select_requested(candidates, problem, target, request)

    def run_kernel() -> T:
        assert kernel is not None
        return convert_result(kernel.run(problem, target.gpu or H100))

    return Algorithm(kernel.name if kernel else "", run_kernel, kernel is not None, reason)


def run_first_applicable[R](op: str, description: str, *algorithms: Algorithm[R]) -> R:
    """Logs the algorithm's name, with the reasons that led to it, and names a scope after it."""
    index, selected = next((i, x) for i, x in enumerate(algorithms) if x.is_applicable)
    reasons = "; ".join(x.reason for x in algorithms[: index + 1] if x.reason)
    log_algorithm(op, selected.name, description + f" ({reasons})" * bool(reasons))
    with jax.named_scope(f"jaxops-{selected.name}"):
        return selected.run()


def log_algorithm(op: str, name: str, description: str) -> None:
    _logger.debug("%s: %s %s", op, name, description)

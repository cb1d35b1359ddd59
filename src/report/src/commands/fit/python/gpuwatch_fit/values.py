"""Decides what the job reads from a GPU on which no kernel runs.

Masks, lengths and counts decide paths and sizes, so the operators that work on them are carried out
on the host, in the simulated GPU's memory. Each block has a tag that says how far its contents can
be trusted. Whatever nobody computed is made up: 0.5, 0 or false, and never NaN.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
import warnings
from typing import Any, Callable

from . import flow, notes, tensors

# A bound is the most that the real value can be.
MADE_UP, BOUND, EXACT = 1, 2, 3
# The rest of a tag: a tensor too large to write is all true, and the version that the tag is for.
ALL_TRUE, ANY_VERSION, VERSION = 4, 8, 16
# Neither converged nor perfect, and safe to divide by or take the logarithm of.
SOME_FLOAT = 0.5
# The simulator copies no more than this.
LARGEST = 1 << 20
MOST_FLOATS = 4096
NO_RESERVE = 0x4000

COMPARISONS = [
    f"{name}.{to}" for name in ("eq", "ne", "lt", "le", "gt", "ge") for to in ("Scalar", "Tensor")
]
# Of tensors that are the same throughout, these give the same at any size.
UNIFORM = [
    *COMPARISONS, "all", "all.dim", "all.dims", "any", "any.dim", "any.dims", "bitwise_not",
    "bitwise_and.Tensor", "bitwise_or.Tensor", "logical_not", "logical_and", "logical_or",
]  # fmt: skip
# Of bounds, these give a bound.
MONOTONE = ["sum.dim_IntList", "cumsum", "max", "max.dim", "amax", "cat"]
OTHERS = ["min", "sub.Tensor", "rsub.Scalar", "isin.Tensor_Tensor", "where.self"]
FACTORIES = [
    "arange", "arange.start", "arange.start_step", "ones", "ones_like", "new_ones", "full",
    "full_like", "new_full", "zeros", "zeros_like", "new_zeros", "scalar_tensor",
]  # fmt: skip

torch: Any = None
Kernel = Callable[..., Any]


def is_on_gpu(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.is_cuda
        and value.layout is torch.strided
    )


def version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else tensor._version


def block(tensor: Any) -> int:
    return tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()


def tag_of(tensor: Any) -> int:
    """0 once the tensor has been changed in place, and if it never had one."""
    if not tensor.is_cuda or not tensor.numel():
        return EXACT
    tag = tensors.tag(block(tensor))
    return (
        tag % ANY_VERSION if tag and (tag & ANY_VERSION or tag // VERSION == version(tensor)) else 0
    )


def trust(tensor: Any) -> int:
    return tag_of(tensor) & EXACT or MADE_UP


def is_made_up(value: Any) -> bool:
    return torch is not None and is_on_gpu(value) and value.numel() == 1 and trust(value) != EXACT


def memory(tensor: Any) -> Any:
    """The same memory as a tensor of the host's, or None if it is large."""
    if not tensor.is_cuda:
        return tensor.detach()
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    length = extent * tensor.element_size()
    if max(length, tensor.numel()) > LARGEST:
        return None
    whole = torch.frombuffer(
        (ctypes.c_char * length).from_address(tensor.data_ptr()), dtype=tensor.dtype
    )
    return whole.as_strided(tensor.shape, tensor.stride())


def made_up(tensor: Any) -> Any:
    return SOME_FLOAT if tensor.is_floating_point() else bool(tag_of(tensor) & ALL_TRUE)


def contents(tensor: Any) -> Any:
    view = memory(tensor)
    if view is not None and tensor.dtype in (torch.float, torch.half, torch.bfloat16, torch.double):
        return (
            view
            if tag_of(tensor)
            else view.masked_fill(view == 0, SOME_FLOAT).nan_to_num(SOME_FLOAT)
        )
    return view


def store(tensor: Any, value: Any, level: int) -> None:
    view = memory(tensor)
    if view is not None:
        view.copy_(value)
    elif value.numel() != 1 or tensor.dtype is not torch.bool:
        return
    elif value:
        level |= ALL_TRUE
    if tensor.numel():
        tensors.set_tag(block(tensor), level + version(tensor) * VERSION)


def operands(arguments: Any) -> list[Any]:
    parts = (part for it in arguments for part in (it if isinstance(it, list) else [it]))
    return [part for part in parts if isinstance(part, torch.Tensor)]


def on_host(arguments: Any, convert: Callable[[Any], Any]) -> list[Any]:
    return [
        on_host(it, convert)
        if isinstance(it, list)
        else convert(it)
        if isinstance(it, torch.Tensor)
        else it
        for it in arguments
    ]


def compute(name: str, operator: Kernel, result: Any, arguments: Any, options: Any) -> None:
    results, inputs = result if isinstance(result, tuple) else (result,), operands(arguments)
    first = results[0]
    if first.is_floating_point() and (first.numel() > MOST_FLOATS or not all(map(tag_of, inputs))):
        return
    level = min(map(trust, inputs))
    views = {id(it): contents(it) for it in inputs}
    is_large = any(it is None for it in views.values()) or memory(first) is None
    if name == "sum.dim_IntList" and inputs[0].dtype is torch.bool and (is_large or level < EXACT):
        is_false = level == EXACT and not tag_of(inputs[0]) & ALL_TRUE
        count = 0 if is_false else inputs[0].numel() // max(first.numel(), 1)
        return store(first, torch.tensor(count, device="cpu"), max(level, BOUND))
    if is_large and name not in UNIFORM:
        return
    if level == BOUND and name not in MONOTONE:
        level = MADE_UP

    def stand_in(tensor: Any) -> Any:
        nonlocal level
        view = views[id(tensor)]
        if view is None or not view.numel():
            return torch.full([1] * tensor.dim(), made_up(tensor), dtype=tensor.dtype, device="cpu")
        level = level if view.numel() == 1 else MADE_UP
        return view[(slice(1),) * view.dim()]

    answer = operator(
        *on_host(arguments, stand_in if is_large else lambda it: views[id(it)]), **options
    )
    for own, value in zip(results, answer if isinstance(answer, tuple) else (answer,)):
        store(own, value, level)
        level = level if level == EXACT else MADE_UP


def copied(name: str, operator: Kernel, result: Any, arguments: Any, options: Any) -> None:
    source = arguments[0]
    if result.is_cuda:
        is_many = source.is_cuda and result.is_floating_point() and result.numel() > MOST_FLOATS
        if not is_many and result.numel() <= LARGEST and (level := tag_of(source) & EXACT):
            view = memory(source)
            if view is not None:
                store(result, view, level)
        elif (
            source.is_cuda
            and not source.is_floating_point()
            and (view := memory(source)) is not None
        ):
            store(result, view, MADE_UP)
    elif result.device.type == "cpu" and source.is_cuda:
        view = contents(source)
        result.detach().copy_(made_up(source) if view is None else view)
        if trust(source) == MADE_UP:
            flow.read_at(sys._getframe(), is_integer=False)


def created(name: str, operator: Kernel, result: Any, arguments: Any, options: Any) -> None:
    if result.numel() > (MOST_FLOATS if result.is_floating_point() else LARGEST // 8):
        return
    if name.startswith("arange"):
        value = operator(*arguments, dtype=result.dtype, device=torch.device("cpu"))
    else:
        number = 1 if "ones" in name else 0 if "zeros" in name else arguments[-1]
        value = torch.full((), number, dtype=result.dtype, device="cpu")
    # Kernels write into zeros without a trace, and in inference mode so does everything.
    is_safe = name.startswith("arange") or (bool(value) and not result.is_inference())
    store(result, value, EXACT if is_safe else MADE_UP)


def drawn(name: str, operator: Kernel, result: Any, arguments: Any, options: Any) -> None:
    store(result, torch.tensor(arguments[-2] - 1, device="cpu"), BOUND)


def judged(name: str, operator: Kernel, result: Any, arguments: Any, options: Any) -> None:
    """The job's numbers are taken to stay finite."""
    source = arguments[0]
    view = memory(source) if trust(source) == EXACT else None
    store(
        result,
        torch.tensor(name == "isfinite", device="cpu") if view is None else operator(view),
        EXACT,
    )


def scanned(name: str, operator: Kernel, result: Any, arguments: Any, options: Any) -> None:
    """A gradient scaler's flag stays at 0."""
    tensors.set_tag(block(arguments[1]), EXACT | ANY_VERSION)


def copy(small_copy: Kernel, original: Kernel, tensor: Any, **options: Any) -> Any:
    """A large copy on the host is pages of zeros that take no RAM until they are written."""
    device, dtype = options.get("device"), options.get("dtype") or tensor.dtype
    is_to_host = device is not None and device.type == "cpu" and is_on_gpu(tensor)
    if not is_to_host or (length := tensor.numel() * dtype.itemsize) <= LARGEST:
        return small_copy(original, tensor, **options)
    flow.read_at(sys._getframe(), is_integer=False)
    pages = mmap.mmap(-1, length, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE)
    storage = torch.frombuffer(pages, dtype=dtype).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, tensor.shape)


def read_number(original: Kernel, tensor: Any) -> Any:
    value, tag = original(tensor), tag_of(tensor)
    is_float = tensor.is_floating_point()
    if tag & EXACT <= MADE_UP:
        flow.read_at(sys._getframe(), is_integer=not is_float and tensor.dtype is not torch.bool)
    return SOME_FLOAT if is_float and not tag and not 0 < abs(value) < float("inf") else value


def to_gpu(value: Any, like: Any, level: int) -> Any:
    result = torch.empty(value.shape, dtype=value.dtype, device=like.device)
    store(result, value, level)
    return result


def assume_most() -> None:
    frame = flow.caller(sys._getframe())
    if not frame.f_code.co_filename.endswith("_tensor_str.py"):
        notes.remark("selection", flow.place_of(frame))


def nonzero(original: Kernel, tensor: Any) -> Any:
    view, count = memory(tensor), tensor.numel()
    if trust(tensor) == EXACT and view is not None:
        return to_gpu(view.nonzero(), tensor, EXACT)
    if trust(tensor) != EXACT:
        assume_most()
    elif not tag_of(tensor) & ALL_TRUE:
        count = 0
    if 0 < count * tensor.dim() * 8 <= LARGEST:
        return to_gpu(torch.ones(tensor.shape, device="cpu").nonzero(), tensor, MADE_UP)
    return torch.empty((count, tensor.dim()), dtype=torch.long, device=tensor.device)


def distinct(operator: Any, is_by_rows: bool) -> Kernel:
    def kernel(original: Kernel, tensor: Any, *arguments: Any, **options: Any) -> Any:
        if trust(tensor) == EXACT and (view := memory(tensor)) is not None:
            return tuple(to_gpu(it, tensor, EXACT) for it in operator(view, *arguments, **options))
        assume_most()
        count = tensor.shape[arguments[0]] if is_by_rows else tensor.numel()
        indexes = [(count,) if is_by_rows else tensor.shape, (count,)][
            : len(operator._schema.returns) - 1
        ]
        values = tensor.new_empty(tensor.shape if is_by_rows else count)
        return values, *(tensor.new_empty(it, dtype=torch.long) for it in indexes)

    return kernel


def bincount(original: Kernel, tensor: Any, weights: Any = None, minlength: int = 0) -> Any:
    level, view = trust(tensor), memory(tensor)
    if level == MADE_UP and not minlength:
        notes.remark("size", flow.place_of(sys._getframe()))
    if view is None or weights is not None:
        return original(tensor, weights, minlength)
    return to_gpu(view.bincount(minlength=minlength), tensor, EXACT if level == EXACT else MADE_UP)


def repeat_interleave(original: Kernel, repeats: Any, *, output_size: int | None = None) -> Any:
    level, view = trust(repeats), memory(repeats)
    if output_size is None:
        if level == MADE_UP or view is None:
            notes.remark("size", flow.place_of(sys._getframe()))
        output_size = repeats.numel() if view is None else int(view.sum())
    return original(repeats, output_size=output_size)


def with_tensor_at(place: int, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A number that stands for a tensor reaches Python as a number, and cannot be passed back."""
    number, others = arguments[place], operands(arguments)
    tensor = torch.tensor(
        number, dtype=torch.double if type(number) is float else None, device="cpu"
    )
    if others:
        tensor = tensor.to(torch.result_type(others[-1], number))
    return (*arguments[:place], tensor, *arguments[place + 1 :])


def original_of(operator: Any) -> tuple[str, Kernel]:
    """The key at which to take an operator's calls, and how to pass one on with its key set."""
    keys, has = torch._C.DispatchKey, operator.has_kernel_for_dispatch_key
    if has(keys.CompositeImplicitAutograd):
        return "CUDA", lambda _, *given, **named: operator.decompose(*given, **named)
    if hasattr(torch.library, "get_kernel"):
        return "CUDA", torch.library.get_kernel(operator, "CUDA").call_boxed
    # Before PyTorch 2.9 a kernel that is replaced is lost, so none is.
    if has(keys.CUDA):
        below, go_on = torch._C._dispatch_keyset_full_after(keys.BackendSelect), operator.redispatch
        return "BackendSelect", lambda own, *given, **named: go_on(own & below, *given, **named)
    shared = keys.CompositeExplicitAutograd
    shared = shared if has(shared) else keys.CompositeExplicitAutogradNonFunctional
    return "CUDA", lambda _, *given, **named: operator._op_dk(shared, *given, **named)


def intercept(library: Any, name: str, wrapper: Kernel) -> None:
    """Has `wrapper(original, ...)` run in the place of an operator's kernel for CUDA."""
    keys, operator = torch._C.DispatchKey, operator_named(name)
    key, original = original_of(operator)
    wanted = [at for at, it in enumerate(operator._schema.arguments) if str(it.type) == "Tensor"]

    def kernel(keyset: Any, *arguments: Any, **options: Any) -> Any:
        for at in wanted:
            if not isinstance(arguments[at], torch.Tensor):
                arguments = with_tensor_at(at, arguments)
        if keyset.has(keys.Python) or (key != "CUDA" and not keyset.has(keys.CUDA)):
            return original(keyset, *arguments, **options)
        with torch._C.DisableTorchFunction():
            return wrapper(
                lambda *given, **named: original(keyset, *given, **named), *arguments, **options
            )

    library.impl(name, kernel, key, with_keyset=True)


def operator_named(name: str) -> Any:
    base, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")


def afterwards(name: str, fill_in: Callable[..., None]) -> Kernel:
    """The real kernel makes the result, and takes the memory that it would."""
    operator = operator_named(name)

    def wrapper(original: Kernel, *arguments: Any, **options: Any) -> Any:
        result = original(*arguments, **options)
        try:  # noqa: SIM105
            fill_in(name, operator, result, arguments, options)
        except (RuntimeError, TypeError, ValueError, IndexError):
            pass  # The host lacks it for this type, so the result stays made up.
        return result

    return wrapper


def attach(module: Any) -> None:
    global torch
    if not hasattr(module._ops.OpOverload, "redispatch"):
        raise ImportError("gpuwatch fit needs PyTorch 2.4 or later")
    torch = module
    families = [
        (UNIFORM + MONOTONE + OTHERS, compute),
        (FACTORIES, created),
        (["_to_copy"], copied),
        (["randint", "randint.low"], drawn),
        (["isfinite", "isnan", "isinf"], judged),
        (["_amp_foreach_non_finite_check_and_unscale_"], scanned),
    ]
    wrappers = {name: afterwards(name, fill_in) for names, fill_in in families for name in names}
    for name in ("_unique", "_unique2", "unique_consecutive", "unique_dim"):
        wrappers[name] = distinct(operator_named(name), is_by_rows=name == "unique_dim")
    wrappers["_to_copy"] = functools.partial(copy, wrappers["_to_copy"])
    wrappers["repeat_interleave.Tensor"] = repeat_interleave
    wrappers |= {"_local_scalar_dense": read_number, "nonzero": nonzero, "bincount": bincount}
    library = attach.library = torch.library.Library("aten", "IMPL")  # type: ignore[attr-defined]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, wrapper in wrappers.items():
            intercept(library, name, wrapper)

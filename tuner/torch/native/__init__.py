"""Joins the C kernel in this folder to this PyTorch, and checks that they agree."""

import contextlib
import ctypes
from array import array
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_char_p, c_int, c_int64, c_uint32, c_void_p
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from solvers.cuda import native
from solvers.cuda.native import declarations, structs
from solvers.dtypes import TYPES
from tuner import settings
from tuner.forks import fork_safe_lock
from tuner.log import log
from tuner.runtime.call import BoundCall
from tuner.runtime.layout import dense_strides
from tuner.runtime.table import Entry

FOLDER = Path(__file__).parent
DISPATCH_KEYS = ("CPU", "CUDA") if torch.version.cuda else ("CPU",)
STAYS_WITH_PYTORCH = b""

# No stable shim offers these. A mangled name holds its signature, so a changed one is not found.
_CPP_NAMES = {
    "global_context": "_ZN2at13globalContextEv",
    "cudnn_enabled": "_ZNK2at7Context16userEnabledCuDNNEv",
    "cudnn_deterministic": "_ZNK2at7Context18deterministicCuDNNEv",
    "deterministic_algorithms": "_ZNK2at7Context23deterministicAlgorithmsEv",
    "float32_precision": "_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE",
    "alias": "_ZN2at4_ops5alias4callERKNS_6TensorE",
    "empty_strided_cuda": (
        "_ZN2at6detail18empty_strided_cudaEN3c108ArrayRefIlEES3_NS1_10ScalarTypeESt8optionalINS1_6DeviceEE"
    ),
    "operator_new": "_Znwm",
    "operator_delete": "_ZdlPv",
}
_KINDS = {"Tensor": "T", "Optional[Tensor]": "t", "List[Tensor]": "A"}  # pytorch.c explains the letters
_KINDS |= {"List[int]": "L", "Optional[List[int]]": "l", "List[bool]": "F"}
MOMENTUM_NAMES = ("momentum", "exponential_average_factor")
_PRECISIONS = ("none", "ieee", "tf32", "bf16")  # at::Float32Precision
_Names = tuple[str, ...]
_POLICY_WORD, _FLAGS_WORD = 1, 2  # of a key
_KeyHeader = c_int64 * (2 + _POLICY_WORD)  # its count of words, and those up to the policy

Operator = declarations.read_structs(FOLDER / "pytorch.c", "Operator").Operator
operators = torch.library.Library("convtune", "FRAGMENT")
_slots: dict[Any, Any] = {}  # an `Operator` for each overload that has been registered
_options_number = ctypes.CFUNCTYPE(c_uint32)(settings.options_number.get)
_dtype_codes: dict[str, int] = {}
_linking = fork_safe_lock()
_linked: list[Any] = []


def _define_replay(name: str, more: str, results: str) -> Any:
    """For callers that have numbered all of a call but its tensors. Undefined results mean: ask `missed`."""
    operators.define(f"{name}(Tensor[] tensors, int number{more}) -> {results}")
    operators.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.convtune, name).default


REPLAY = _define_replay("replay", "", "Tensor")
REPLAY_NORM = [
    _define_replay(name, ", float momentum", "(Tensor, Tensor, Tensor, Tensor)")
    for name in ("replay_norm", "replay_norm_backward")
]


def symbol(name: str) -> int | None:
    """The process's own symbols come first: a preloaded allocator replaces `new` and `delete`."""
    file = Path(torch.__file__).with_name("lib") / f"libtorch_{DISPATCH_KEYS[-1].lower()}.so"
    for path in (None, str(file), native.library().binary._name):
        with contextlib.suppress(AttributeError, OSError):
            return ctypes.cast(ctypes.CDLL(path)[_CPP_NAMES.get(name, name)], c_void_p).value
    return None


def flags() -> int:
    """PyTorch's switches, as pytorch.c packs them."""
    switches = torch._C._get_cudnn_enabled() | torch._C._get_cudnn_deterministic() << 1
    precision = _PRECISIONS.index(torch._C._get_fp32_precision_getter("cuda", "conv"))
    return switches | torch._C._get_deterministic_algorithms() << 2 | precision << 3


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For checks of our own, which no mode or transform of the caller's should see."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        yield


def register(
    library: Any, overload: Any, dispatch_key: str, pytorch_kernel: int | None = None, **fields: Any
) -> Callable[[], None]:
    """Make the C kernel serve an operator, with these fields of `Operator`. Gives what undoes that."""
    schema = overload._schema
    kinds = "".join(
        "M" if a.name in MOMENTUM_NAMES else _KINDS.get(str(a.type), "N") for a in schema.arguments
    )
    operator = _slots.setdefault(
        overload, Operator(kinds.encode(), result_count=len(schema.returns), **fields)
    )
    operator.pytorch_kernels[DISPATCH_KEYS.index(dispatch_key)] = pytorch_kernel
    names = (text.encode() for text in (*schema.name.split("::"), dispatch_key))
    if not (handle := library.register([*_slots].index(overload), ctypes.addressof(operator), *names)):
        raise RuntimeError(f"it refused a kernel for {schema.name}")
    return partial(library.unregister, handle)


def _load() -> Any:
    """Raises RuntimeError unless the library reads a call as Python does."""
    library = native.load(FOLDER, ["register", "unregister"])
    if missing := library.link(ctypes.CFUNCTYPE(c_void_p, c_char_p)(lambda name: symbol(name.decode()))):
        raise RuntimeError(f"it has no {missing.decode()}")
    for name in (*TYPES, "uint8"):
        if not (shim := symbol(f"aoti_torch_dtype_{TYPES[name].library_name if name in TYPES else name}")):
            raise RuntimeError(f"it has no code for {name}")
        _dtype_codes[name] = ctypes.CFUNCTYPE(c_int)(shim)()
    library.watch_options(ctypes.addressof(settings.has_options), _options_number)
    for dispatch_key in DISPATCH_KEYS:
        register(library, REPLAY, dispatch_key, x=0, w=1)
        for is_backward, overload in enumerate(REPLAY_NORM):
            register(library, overload, dispatch_key, is_backward=is_backward)
    with unobserved():
        REPLAY([torch.empty_strided((2, 3), (1, 5), dtype=torch.float32, device="cpu")], -7)
    words = array("q", missed(library)[0] or b"").tolist()
    if words[_FLAGS_WORD:] != [flags(), 2, _dtype_codes["fp32"], 0, -1, 0, 2, 1, 3, 5, -7]:
        raise RuntimeError("it passes arguments in another way")
    return library


def _link() -> Any:
    try:
        return native.library() and _load()
    except Exception as error:
        log.warning(
            "convtune's C library does not fit PyTorch %s (%s), so calls go through Python and cost the host"
            " more. It needs PyTorch 2.10 or later",
            torch.__version__,
            str(error),
        )
        return None


def linked() -> Any:
    """The C library, or None after one message."""
    if not _linked:
        with _linking:
            if not _linked:
                _linked.append(_link())
    return _linked[0]


def missed(library: Any) -> tuple[bytes | None, int]:
    """The key and the policy of this thread's latest miss. The key may be None or `STAYS_WITH_PYTORCH`."""
    address = library.missed_key()
    count, *header = _KeyHeader.from_address(address)
    key = STAYS_WITH_PYTORCH if count < 0 else ctypes.string_at(address + 8, 8 * count) or None
    return key, header[_POLICY_WORD]


@lru_cache(maxsize=1024)
def _places(names: _Names, updated: _Names, *places: _Names) -> bytes:
    """A `structs.Array` for each name, with its positions among the buffers, arguments and results."""
    rows = [
        (*[place.index(name) if name in place else -1 for place in places], name in updated) for name in names
    ]
    if updated:
        rows.append((places[0].index("momentum"), structs.MAX_BUFFERS - 1, -1, False))
    return bytes(declarations.array(structs.Array, rows))


def _as_data(bound: BoundCall, arguments: Sequence[str], results: Sequence[str]) -> Any:
    names, call = (*dict.fromkeys([*bound.inputs, *bound.allocated]),), bound.call
    places = _places(names, call.problem.updated, call.buffers, tuple(arguments), tuple(results))
    arrays = (structs.Array * (len(places) // ctypes.sizeof(structs.Array))).from_buffer_copy(places)
    for name, (sizes, channels_last, dtype) in bound.allocated.items():
        strides = dense_strides(sizes, channels_last)
        arrays[names.index(name)].shape = structs.Shape(len(sizes), _dtype_codes[dtype], sizes, strides)
    return structs.Call(ctypes.pointer(bound.program.data), bound.label.encode(), arrays, len(arrays))


def publish(key: Any, entry: Entry, names: Sequence[tuple[Sequence[str], Sequence[str]]]) -> bool:
    """Describe an entry to C, unless another thread has changed PyTorch's switches since C made the key.

    `names` has the buffers that the operator's arguments and its results are to each bound call.
    """
    if not isinstance(key, bytes):
        return True
    if memoryview(key).cast("q")[_FLAGS_WORD] != flags():
        return False
    for index, bound in enumerate(entry.bound):
        if bound:
            entry.data.calls[index] = ctypes.pointer(_as_data(bound, *names[index]))
    return True

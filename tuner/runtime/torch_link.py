"""Joins the C library to this PyTorch, and checks that they agree. Only a caller with tensors loads it."""

import contextlib
import ctypes
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from solvers.cuda import native
from solvers.dtypes import TYPES
from tuner import settings
from tuner.forks import fork_safe_lock
from tuner.runtime.table import Entry

# No stable shim offers these. A mangled name holds its signature, so a changed one is not found.
_CPP_NAMES = {
    "global_context": "_ZN2at13globalContextEv",
    "cudnn_enabled": "_ZNK2at7Context16userEnabledCuDNNEv",
    "cudnn_deterministic": "_ZNK2at7Context18deterministicCuDNNEv",
    "deterministic_algorithms": "_ZNK2at7Context23deterministicAlgorithmsEv",
    "float32_precision": "_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE",
    "native_convolution": (
        "_ZN2at6native12_convolutionERKNS_6TensorES3_RKSt8optionalIS1_EN3c108ArrayRefIlEESA_SA_bSA_lbbbb"
    ),
    "alias": "_ZN2at4_ops5alias4callERKNS_6TensorE",
    "operator_new": "_Znwm",
    "operator_delete": "_ZdlPv",
}
_PRECISIONS = ("none", "ieee", "tf32", "bf16")  # at::Float32Precision
# The words that begin a key, as in pytorch.c.
_POLICY_WORD, _FLAGS_WORD = 1, 2
STAYS_WITH_PYTORCH = b""
DISPATCH_KEYS = ("CPU", "CUDA") if torch.version.cuda else ("CPU",)

operators = torch.library.Library("convtune", "FRAGMENT")
operators.define("replay(Tensor[] tensors, int number) -> Tensor")
operators.impl("replay", torch.library.fallthrough_kernel, "Autograd")
replay = torch.ops.convtune.replay.default._op

_options_number = ctypes.CFUNCTYPE(ctypes.c_uint32)(settings.options_number.get)
_dtype_codes: dict[str, int] = {}
_linking = fork_safe_lock()
_linked: list[Any] = []


def _symbol(name: str) -> Any:
    # The process's own symbols come first: a preloaded allocator replaces `new` and `delete`.
    for library in (None, "libtorch_cuda.so" if torch.version.cuda else "libtorch_cpu.so"):
        with contextlib.suppress(AttributeError, OSError):
            return ctypes.CDLL(library and str(Path(torch.__file__).with_name("lib") / library))[name]
    return None


def _address(name: bytes) -> int | None:
    return ctypes.cast(_symbol(_CPP_NAMES.get(name.decode(), name.decode())), ctypes.c_void_p).value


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


def _check(library: Any) -> None:
    """Raises RuntimeError unless the library reads a call as Python does."""
    if missing := library.link(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(_address)):
        raise RuntimeError(f"it has no {missing.decode()}")
    for name in (*TYPES, "uint8"):
        shim = _symbol(f"aoti_torch_dtype_{TYPES[name].library_name if name in TYPES else name}")
        if not shim:
            raise RuntimeError(f"it has no code for {name}")
        _dtype_codes[name] = shim()
    library.watch_options(ctypes.addressof(settings.has_options), _options_number)
    if not all(library.register_direct(key.encode()) for key in DISPATCH_KEYS):
        raise RuntimeError("it refused a kernel")
    with unobserved():
        replay([torch.empty_strided((2, 3), (1, 5), dtype=torch.float32, device="cpu")], -7)
    words = array("q", missed_key(library) or b"").tolist()
    if words[_FLAGS_WORD:] != [flags(), -7, 2, _dtype_codes["fp32"], 0, -1, 0, 2, 1, 3, 5]:
        raise RuntimeError("it passes arguments in another way")


def linked() -> Any:
    """The C library, or None after one message."""
    if not _linked:
        with _linking:
            if not _linked:
                _linked.append(_link())
    return _linked[0]


def _link() -> Any:
    try:
        if library := native.library():
            _check(library)
        return library
    except Exception as error:
        settings.log.warning(
            "convtune's C library does not fit PyTorch %s (%s), so calls go through Python and cost the host"
            " more. It needs PyTorch 2.10 or later",
            torch.__version__,
            error,
        )
        return None


def missed_key(library: Any) -> bytes | None:
    """Of this thread's latest call that C did not serve: None if it has no key, or `STAYS_WITH_PYTORCH`."""
    address = library.missed_key()
    count = ctypes.c_int64.from_address(address).value
    return STAYS_WITH_PYTORCH if count < 0 else ctypes.string_at(address + 8, 8 * count) or None


def missed_policy(library: Any) -> int:
    """It is there even for a call with no key."""
    return ctypes.c_int64.from_address(library.missed_key() + 8 * (1 + _POLICY_WORD)).value


def publish(key: bytes | None, argument_names: Sequence[Sequence[str]], entry: Entry) -> bool:
    """Describe an entry to C, unless another thread has changed PyTorch's switches since C made the key."""
    if not key or memoryview(key).cast("q")[_FLAGS_WORD] != flags():
        return False
    pairs = zip(entry.calls, argument_names, strict=True)
    entry.describe(key, [call and call.as_data(names, _dtype_codes) for call, names in pairs])
    return True

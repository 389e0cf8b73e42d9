"""An H100 that is not there: a context whose driver only records. As a script, it checks the C library."""

import contextlib
import ctypes
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from solvers import Launch, Problem, registry
from solvers.buffers import BUFFERS, SCALARS
from solvers.cuda import executable, native
from solvers.cuda.context import Context
from solvers.cuda.native import build, declarations, structs
from solvers.cuda.params import pack_params
from solvers.cuda.program import Program, is_capturing
from solvers.device import named_device

H100, CONTEXT, GREEN_CONTEXT, OTHER_GPUS_CONTEXT = named_device("h100"), 0x1200, 0x3400, 0x5601
KEYS = [
    "fwd-bf16-NHWC-n8-c64-k128-g1-i28x28-f3x3-p1x1-s1x1-d1x1-bias-residual-relu",
    "bwd-data-fp16-NCHW-n4-c32-k64-g1-i15x15-f3x3-p1x1-s2x2-d1x1",
    "bwd-weights-fp16-NHWC-n16-c64-k64-g1-i28x28-f3x3-p1x1-s1x1-d1x1",
    "bwd-weights-fp32-NCHW-n4-c32-k32-g32-i14x14-f3x3-p1x1-s1x1-d1x1",
]


class Log(ctypes.Structure):
    _fields_ = (
        ("used_bytes", ctypes.c_int64),
        ("is_capturing", ctypes.c_int64),
        ("bytes", ctypes.c_ubyte * 2**16),
    )

    def take(self):
        found, self.used_bytes = bytes(self.bytes)[: self.used_bytes], 0
        return found


def build_recorder(folder, *flags):
    binary = Path(folder, "recording.so")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", *build.FLAGS, *flags, f"-I{build.FOLDER}", source, "-o", binary], check=True)
    return binary


def addresses_of(binary, names):
    return {name: ctypes.cast(binary[name], ctypes.c_void_p).value for name in names}


class RecordingContext(Context):
    def __init__(self, recorder):
        self.ordinal, self.device, self.allows_early_launch, self.functions = 0, H100, True, {}
        functions = addresses_of(recorder, [name for name, _ in structs.Driver._fields_[2:]])
        self.driver = declarations.with_functions(
            structs.Driver, functions, primary_context=CONTEXT, device=0
        )

    def loading(self):
        return contextlib.nullcontext()

    def load(self, kernel, cubin):
        return self.functions.setdefault(kernel, 1)

    def encode(self, tensor_map, target_address):
        ctypes.memset(target_address, 0xEE, 128)


def expected_record(launch, addresses, context=CONTEXT):
    def address(pointer):
        return struct.pack("<Q", addresses[BUFFERS.index(pointer.buffer)] + pointer.offset_bytes)

    packed = pack_params(launch, SCALARS)
    params = bytearray(packed.data)
    for at, pointer in packed.pointers:
        params[at : at + 8] = address(pointer)
    for at, tensor_map in packed.tensor_maps:
        params[at : at + 128] = address(tensor_map.pointer) + b"\xee" * 120
    return struct.pack("<Q7I", context, *launch.grid, launch.threads, 1, 1, launch.shared_bytes) + params


def in_threads(work):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))


def check_plans(recorder):
    context, plans = RecordingContext(recorder), []
    executable.context_of = lambda ordinal: context
    for problem in map(Problem.from_key, KEYS):
        for solver in registry.applicable(problem, H100, None):
            plan = solver.plan(problem, H100, solver.default_config(problem, H100))
            context.functions |= {step.kernel: len(pack_params(step, SCALARS).data) for step in plan.steps}
            plans.append((plan, executable.Executable(plan, BUFFERS, 0, None, SCALARS)))
    steps = [step for plan, _ in plans for step in plan.steps]
    assert all(isinstance(step, Launch) for step in steps) and len(steps) > len(plans) >= 8
    assert any(pack_params(step, SCALARS).tensor_maps for step in steps)

    def work(number):
        log, addresses = Log(), tuple(number << 40 | (1 + index) << 32 for index in range(len(BUFFERS)))
        for plan, run in plans:
            expected = b"".join(expected_record(step, addresses) for step in plan.steps)
            for _ in range(20):
                run(addresses, ctypes.addressof(log))
                assert log.take() == expected and recorder.context_depth() == 0
        assert not is_capturing(context.driver, ctypes.addressof(log))
        for current, used in ((GREEN_CONTEXT, GREEN_CONTEXT), (OTHER_GPUS_CONTEXT, CONTEXT)):
            context.driver.push_context(current)
            run(addresses, ctypes.addressof(log))
            assert log.take() == b"".join(expected_record(step, addresses, used) for step in plan.steps)
            assert recorder.context_depth() == 1
            context.driver.pop_context(ctypes.byref(ctypes.c_void_p()))

    in_threads(work)


def check_gemm(recorder):
    operation = ctypes.c_uint64()
    gemm = declarations.with_functions(
        structs.Gemm,
        addresses_of(recorder, ["matmul", "set_attribute"]),
        operation=ctypes.addressof(operation),
        **dict(
            a=1, b=0, added=4, result=2, bias=3, workspace=5, workspace_offset_bytes=256, workspace_bytes=9
        ),
    )
    run = Program([gemm], RecordingContext(recorder).driver)

    def work(number):
        log, (x, w, y, bias, residual, workspace) = Log(), range(number * 1000, number * 1000 + 6)
        for _ in range(300):
            run((x, w, y, bias, residual, workspace), ctypes.addressof(log))
            assert log.take() == struct.pack("<7Q", bias, w, x, residual, y, workspace + 256, 9)

    in_threads(work)


def check_table(recorder, library):
    """Entries are freed while other threads look them up, as soon as they have no users."""
    malloc, free = ctypes.CDLL(None).malloc, ctypes.CDLL(None).free
    malloc.restype, free.argtypes, recorder.use_entry.restype = (
        ctypes.c_void_p,
        [ctypes.c_void_p],
        ctypes.c_bool,
    )
    keys, hits, done = [struct.pack("<2q", 7, index) for index in range(3)], [], threading.Event()

    def look_up():
        while not done.is_set():
            functions = [library.binary.convtune_acquire]
            hits.extend(filter(None, (recorder.use_entry(*functions, key) for key in keys)))

    served, threads = 0, [threading.Thread(target=look_up) for _ in range(3)]
    for thread in threads:
        thread.start()
    for turn in range(300):
        address = malloc(ctypes.sizeof(structs.Entry))
        ctypes.memset(address, 0, ctypes.sizeof(structs.Entry))
        entry = structs.Entry.from_address(address)
        entry.key, entry.key_words, entry.max_served = keys[turn % 3], 2, 2**62
        library.insert(address)
        while not recorder.read_atomic(ctypes.c_void_p(address + structs.Entry.served.offset)):
            pass
        library.remove(address)
        while recorder.read_atomic(ctypes.c_void_p(address + structs.Entry.users.offset)):
            pass
        served += entry.served
        free(address)
    done.set()
    for thread in threads:
        thread.join()
    assert served == len(hits) >= 300


if __name__ == "__main__":
    recorder_path, *library_path = sys.argv[1:]
    build.binary_name = lambda sources: library_path[0]  # an absolute path
    loaded = native.library() if library_path else None
    native.library = lambda: loaded
    check_plans(ctypes.CDLL(recorder_path))
    check_gemm(ctypes.CDLL(recorder_path))
    if loaded:
        check_table(ctypes.CDLL(recorder_path), loaded)
    print("right")

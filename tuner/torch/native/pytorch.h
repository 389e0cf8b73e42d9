// What the library needs of PyTorch: its stable C shims, which give 0 for success and swallow exceptions,
// and a few C++ functions where no shim exists. __init__.py finds them by name.
#pragma once

#include "replay.h"

typedef void *Tensor;    // AtenTensorHandle, which is the address of an at::Tensor
typedef uint64_t Value;  // StableIValue. An optional one is 0, or the address of a Value made by `new`
typedef void BoxedKernel(Value *stack, uint64_t argument_count, uint64_t result_count);

enum { DEVICE_CPU = 0, MAX_LIST = 3, MAX_RESULTS = 4 };  // c10::DeviceType, and our own limits

typedef struct { const int64_t *items; size_t count; } IntArrayRef;
typedef struct { int8_t type, index; bool has_value; } OptionalDevice;
// C++ returns an at::Tensor, or a tuple of them, through a hidden pointer. So does C for a large struct.
typedef struct { void *impls[MAX_RESULTS]; } Returned;

#define IMPORTS(X)                                                                                          \
    X(int, aoti_torch_is_defined, Tensor, bool *)                                                           \
    X(int, aoti_torch_get_dim, Tensor, int64_t *)                                                           \
    X(int, aoti_torch_get_sizes, Tensor, int64_t **)                                                        \
    X(int, aoti_torch_get_strides, Tensor, int64_t **)                                                      \
    X(int, aoti_torch_get_dtype, Tensor, int32_t *)                                                         \
    X(int, aoti_torch_get_device_type, Tensor, int32_t *)                                                   \
    X(int, aoti_torch_get_device_index, Tensor, int32_t *)                                                  \
    X(int, torch_get_const_data_ptr, Tensor, char **)                                                       \
    X(int, aoti_torch_get_data_ptr, Tensor, char **)                                                        \
    X(int, aoti_torch_empty_strided, int64_t, const int64_t *, const int64_t *, int, int, int, Tensor *)    \
    X(int, aoti_torch_copy_, Tensor, Tensor, int)                                                           \
    X(int, aoti_torch_new_tensor_handle, Tensor, Tensor *)                                                  \
    X(int, aoti_torch_new_uninitialized_tensor, Tensor *)                                                   \
    X(int, aoti_torch_delete_tensor_object, Tensor)                                                         \
    X(int, torch_new_list_reserve_size, size_t, Value *)                                                    \
    X(int, torch_list_push_back, Value, Value)                                                              \
    X(int, torch_list_size, Value, size_t *)                                                                \
    X(int, torch_list_get_item, Value, size_t, Value *)                                                     \
    X(int, torch_delete_list, Value)                                                                        \
    X(int, torch_parallel_for, int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void *), void *)       \
    X(int, aoti_torch_call_dispatcher, const char *, const char *, Value *)                                 \
    X(int, aoti_torch_library_init_impl, const char *, const char *, const char *, uint32_t, void **)       \
    X(int, aoti_torch_library_impl, void *, const char *, BoxedKernel *)                                    \
    X(int, aoti_torch_delete_library_object, void *)                                                        \
    X(void, aoti_torch_check, bool, const char *, const char *, uint32_t, const char *)                     \
    X(Returned, alias, Tensor)                                                                              \
    X(void *, global_context, void)                                                                         \
    X(bool, cudnn_enabled, void *)                                                                          \
    X(bool, cudnn_deterministic, void *)                                                                    \
    X(bool, deterministic_algorithms, void *)                                                               \
    X(int, float32_precision, void *, int backend, int operation)                                           \
    X(void *, operator_new, size_t)                                                                         \
    X(void, operator_delete, void *)                                                                        \
    /* The library in solvers/cuda/native. */                                                               \
    X(int, convtune_run, const Program *, char **, void *)                                                  \
    X(bool, convtune_is_capturing, const Driver *, void *)                                                  \
    X(Entry *, convtune_acquire, const int64_t *, int64_t)

// A build without CUDA lacks the first two, and profiler labels are not worth refusing a release for.
#define OPTIONAL_IMPORTS(X)                                                                                 \
    X(int, aoti_torch_get_current_cuda_stream, int, void **)                                                \
    X(Returned, empty_strided_cuda, IntArrayRef, IntArrayRef, int8_t dtype, OptionalDevice)                 \
    X(int, aoti_record_function_start, const char *, void *, void *, uint64_t, void **)                     \
    X(int, aoti_record_function_end, void *)

#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
struct Imports { IMPORTS(DECLARE) OPTIONAL_IMPORTS(DECLARE) };

#pragma GCC visibility push(hidden)
extern struct Imports torch;

typedef struct { int64_t count, items[MAX_LIST]; } List;

typedef struct {  // a call's arguments, by their positions
    const Value *values;
    Tensor tensors[MAX_BUFFERS];  // NULL where absent
    char *addresses[MAX_BUFFERS];
    List lists[MAX_BUFFERS];
    int32_t device_type, device;  // a GPU's, if any tensor is on one
} Arguments;

static inline double real(Value value) { return (union { Value bits; double number; }){value}.number; }

// ---- fallbacks.c

// Calls PyTorch's `kernel`. False hands the call to Python. Only a convolution's backward pass can be shared
// with `calls`.
typedef bool Fallback(void *kernel, const Arguments *given, const Call *const *calls, Tensor *results);
Tensor handle_of(void *impl);

// ---- policy.c. A policy says under which tuner.options a call runs, and how eagerly convtune takes it.

enum { LEVEL_OFF = 0, LEVEL_SURVEY = 3, LEVEL_BITS = 2 };  // as in tuner/torch/scope.py

uint32_t forward_policy(const char *x, const char *w);
uint32_t backward_policy(const char *x, const char *w);
#pragma GCC visibility pop
bool convtune_pause(bool pauses);  // gives whether this thread was paused

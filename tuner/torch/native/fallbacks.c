// Calls PyTorch's own kernel of each operator, by its C++ signature. The dispatcher offers C no way to
// reach a kernel that has been overridden.

#include "pytorch.h"

typedef struct { void *impl; bool has_value; } OptionalTensor;
typedef const OptionalTensor *Optional;
typedef struct { bool items[3]; } Mask;

#define TENSOR(at) given->tensors[at]
#define OPTIONAL(at) &(OptionalTensor){TENSOR(at) ? *(void **)TENSOR(at) : NULL, TENSOR(at) != NULL}
#define LIST(at) (IntArrayRef){given->lists[at].items, given->lists[at].count}
#define ITEMS(at) given->lists[at].items, given->lists[at].count
#define INTEGER(at) (int64_t)given->values[at]
#define REAL(at) real(given->values[at])
#define MASK(at) (Mask){{given->lists[at].items[0], given->lists[at].items[1], given->lists[at].items[2]}}
#define FALLBACK(name) \
    bool convtune_##name(void *kernel, const Arguments *given, const Call *const *calls, Tensor *results)

Tensor handle_of(void *impl) {
    void **handle = torch.operator_new(sizeof impl);
    *handle = impl;
    return handle;
}

// libstdc++ lays a tuple out from its last element to its first.
static bool unpack(int count, Tensor *results, Returned returned) {
    for (int i = 0; i < count; i++) results[i] = handle_of(returned.impls[count - 1 - i]);
    return true;
}

FALLBACK(_convolution) {
    Returned (*run)(Tensor, Tensor, Optional, IntArrayRef, IntArrayRef, IntArrayRef, bool, IntArrayRef,
                    int64_t, bool, bool, bool, bool) = kernel;
    return unpack(1, results,
                  run(TENSOR(0), TENSOR(1), OPTIONAL(2), LIST(3), LIST(4), LIST(5), INTEGER(6), LIST(7), INTEGER(8),
                      INTEGER(9), INTEGER(10), INTEGER(11), INTEGER(12)));
}

FALLBACK(cudnn_convolution) {
    Returned (*run)(Tensor, Tensor, IntArrayRef, IntArrayRef, IntArrayRef, int64_t, bool, bool, bool) = kernel;
    return unpack(1, results,
                  run(TENSOR(0), TENSOR(1), LIST(2), LIST(3), LIST(4), INTEGER(5), INTEGER(6), INTEGER(7),
                      INTEGER(8)));
}

static bool sum_over_pixels(Tensor dy, Tensor *result) {
    int64_t dims;
    torch.aoti_torch_get_dim(dy, &dims);
    Value *axes = torch.operator_new(sizeof *axes);
    torch.torch_new_list_reserve_size(dims, axes);
    for (int64_t axis = 0; axis < dims; axis++)
        if (axis != 1) torch.torch_list_push_back(*axes, axis);
    torch.aoti_torch_new_tensor_handle(dy, &dy);  // the dispatcher takes its arguments over
    Value stack[] = {(Value)dy, (Value)axes, false, 0};
    if (torch.aoti_torch_call_dispatcher("aten::sum", "dim_IntList", stack)) return false;
    *result = (Tensor)stack[0];
    return true;
}

// The results are dx, dw and the bias's gradient. This kernel is a shim.
FALLBACK(convolution_backward) {
    typedef const int64_t *Items;
    int (*run)(Tensor, Tensor, Tensor, Items *, int64_t, Items, int64_t, Items, int64_t, Items, int64_t, int, Items,
               int64_t, int64_t, const int32_t *, int64_t, Tensor *, Tensor *, Tensor *) = kernel;
    if (!given->addresses[0] || !given->addresses[1] || !given->addresses[2]) return false;
    const int64_t *wanted = given->lists[10].items;
    int32_t theirs[] = {wanted[0] && !calls[0], wanted[1] && !calls[1], wanted[2] && !calls[2]};
    if ((calls[0] || calls[1]) && !theirs[0] && !theirs[1])
        return !theirs[2] || sum_over_pixels(TENSOR(0), &results[2]);
    // No bias_sizes: 2.11's shim reads them from freed memory. Only empty tensors need them, and go to Python.
    return run && !run(TENSOR(0), TENSOR(1), TENSOR(2), NULL, 0, ITEMS(4), ITEMS(5), ITEMS(6), INTEGER(7), ITEMS(8),
                       INTEGER(9), theirs, 3, &results[0], &results[1], &results[2]);
}

FALLBACK(native_batch_norm) {
    Returned (*run)(Tensor, Optional, Optional, Optional, Optional, bool, double, double) = kernel;
    return unpack(3, results,
                  run(TENSOR(0), OPTIONAL(1), OPTIONAL(2), OPTIONAL(3), OPTIONAL(4), INTEGER(5), REAL(6), REAL(7)));
}

FALLBACK(cudnn_batch_norm) {
    Returned (*run)(Tensor, Tensor, Optional, Optional, Optional, bool, double, double) = kernel;
    return unpack(4, results,
                  run(TENSOR(0), TENSOR(1), OPTIONAL(2), OPTIONAL(3), OPTIONAL(4), INTEGER(5), REAL(6), REAL(7)));
}

FALLBACK(native_group_norm) {
    Returned (*run)(Tensor, Optional, Optional, int64_t, int64_t, int64_t, int64_t, double) = kernel;
    return unpack(3, results,
                  run(TENSOR(0), OPTIONAL(1), OPTIONAL(2), INTEGER(3), INTEGER(4), INTEGER(5), INTEGER(6),
                      REAL(7)));
}

FALLBACK(native_batch_norm_backward) {
    Returned (*run)(Tensor, Tensor, Optional, Optional, Optional, Optional, Optional, bool, double, Mask) = kernel;
    return unpack(3, results,
                  run(TENSOR(0), TENSOR(1), OPTIONAL(2), OPTIONAL(3), OPTIONAL(4), OPTIONAL(5), OPTIONAL(6),
                      INTEGER(7), REAL(8), MASK(9)));
}

FALLBACK(cudnn_batch_norm_backward) {
    Returned (*run)(Tensor, Tensor, Tensor, Optional, Optional, Optional, Optional, double, Tensor) = kernel;
    return unpack(3, results,
                  run(TENSOR(0), TENSOR(1), TENSOR(2), OPTIONAL(3), OPTIONAL(4), OPTIONAL(5), OPTIONAL(6), REAL(7),
                      TENSOR(8)));
}

FALLBACK(native_group_norm_backward) {
    Returned (*run)(Tensor, Tensor, Tensor, Tensor, Optional, int64_t, int64_t, int64_t, int64_t, Mask) = kernel;
    return unpack(3, results,
                  run(TENSOR(0), TENSOR(1), TENSOR(2), TENSOR(3), OPTIONAL(4), INTEGER(5), INTEGER(6), INTEGER(7),
                      INTEGER(8), MASK(9)));
}

// Kernels for PyTorch's dispatcher. Each builds a key, looks it up, allocates and runs a program, without
// Python. A miss goes to Python, which serves it and adds an entry.
// PyTorch raises by unwinding through these frames, so build with -fexceptions.

#include "pytorch.h"

#include <stdio.h>
#include <string.h>

struct PyTorch torch;

// Gives the name of the first import that is missing, or NULL.
const char *convtune_link(void *find(const char *)) {
#define FIND(result, name, ...) *(void **)&torch.name = find(#name);
#define REQUIRE(result, name, ...) if (!torch.name) return #name;
    IMPORTS(FIND) OPTIONAL_IMPORTS(FIND) IMPORTS(REQUIRE)
    return NULL;
}

// ---- Arguments, and the key: all that a choice or a bound call depends on.

enum { DEVICE_CPU = 0, BACKEND_CUDA = 1, OPERATION_CONV = 1 };  // c10::DeviceType and at::Float32*
enum { FULL_ALIGNMENT_BYTES = 16, MAX_LIST = 3, MAX_KEY_WORDS = 32 + MAX_BUFFERS * (5 + 2 * MAX_DIMS) };
enum { OPERATOR_WORD, POLICY_WORD, FLAGS_WORD, HEADER_WORDS };
enum { FORWARD, BACKWARD, DIRECT };

typedef struct { int64_t count, words[MAX_KEY_WORDS]; } Key;
typedef struct { int64_t count, items[MAX_LIST]; } List;

typedef struct {
    Key key;
    Tensor tensors[MAX_BUFFERS];  // NULL where absent
    char *addresses[MAX_BUFFERS];
    int32_t device_type, device;  // of the first
    List stride, padding, dilation, output_padding, wanted;
    int64_t transposed, groups;
} Arguments;

static void add(Key *key, int64_t word) { key->words[key->count++] = word; }

// cuDNN enabled, deterministic cuDNN, deterministic algorithms, and above them the precision of fp32.
int64_t convtune_flags(void) {
    void *context = torch.global_context();
    return torch.cudnn_enabled(context) | torch.cudnn_deterministic(context) << 1 |
           torch.deterministic_algorithms(context) << 2 |
           torch.float32_precision(context, BACKEND_CUDA, OPERATION_CONV) << 3;
}

static void start_key(Key *key, int operator) {
    key->count = HEADER_WORDS;
    key->words[OPERATOR_WORD] = operator;
    key->words[POLICY_WORD] = 0;
    key->words[FLAGS_WORD] = convtune_flags();
}

// The readers give false for what a key cannot hold, and Python then serves the call.
static bool read_tensor(Arguments *given, int argument, Value value) {
    Tensor tensor = (Tensor)value;
    Key *key = &given->key;
    bool is_defined = false;
    if (tensor) torch.aoti_torch_is_defined(tensor, &is_defined);  // conv2d passes an undefined bias, not None
    given->tensors[argument] = is_defined ? tensor : NULL;
    if (!is_defined) return add(key, 0), argument > 1;

    int64_t dims, *sizes, *strides;
    int32_t dtype, device_type, device;
    if (torch.aoti_torch_get_dim(tensor, &dims) || dims < 1 || dims > MAX_DIMS ||
        torch.aoti_torch_get_sizes(tensor, &sizes) || torch.aoti_torch_get_strides(tensor, &strides) ||
        torch.aoti_torch_get_dtype(tensor, &dtype) || torch.aoti_torch_get_device_type(tensor, &device_type) ||
        torch.aoti_torch_get_device_index(tensor, &device) ||
        torch.torch_get_const_data_ptr(tensor, &given->addresses[argument]) || !given->addresses[argument])
        return false;  // an empty tensor has no address
    add(key, dims);
    add(key, dtype);
    add(key, device_type);
    add(key, device);
    add(key, (uintptr_t)given->addresses[argument] % FULL_ALIGNMENT_BYTES);
    for (int64_t axis = 0; axis < dims; axis++) {
        if (!sizes[axis]) return false;
        add(key, sizes[axis]);
        add(key, strides[axis]);
    }
    if (argument == 0) given->device_type = device_type, given->device = device;
    return true;
}

static bool read_list(Key *key, List *list, Value value) {
    size_t count;
    if (torch.torch_list_size(value, &count) || count > MAX_LIST) return false;
    add(key, list->count = count);
    for (size_t i = 0; i < count; i++) {
        torch.torch_list_get_item(value, i, (Value *)&list->items[i]);
        add(key, list->items[i]);
    }
    return true;
}

static bool read_geometry(Arguments *given, const Value *values) {
    Key *key = &given->key;
    add(key, given->transposed = values[3]);
    add(key, given->groups = values[5]);
    return read_list(key, &given->stride, values[0]) && read_list(key, &given->padding, values[1]) &&
           read_list(key, &given->dilation, values[2]) && read_list(key, &given->output_padding, values[4]);
}

// A boxed kernel owns its arguments. Kinds: Tensor, List and Integer, in lower case if optional.
typedef struct { const Value *stack; const char *kinds; } Owned;

static Value unboxed(Value optional) { return optional ? *(Value *)optional : 0; }

static void release_arguments(Owned *owned) {
    for (; *owned->kinds; owned->kinds++, owned->stack++) {
        char kind = *owned->kinds;
        bool is_optional = kind == 't' || kind == 'l';
        Value value = is_optional ? unboxed(*owned->stack) : *owned->stack;
        if (value && (kind == 'T' || kind == 't')) torch.aoti_torch_delete_tensor_object((Tensor)value);
        if (value && (kind == 'L' || kind == 'l')) torch.torch_delete_list(value);
        if (is_optional) torch.operator_delete((void *)*owned->stack);
    }
}

// ---- A hit. These functions give false if anything fails. Python then makes the call again, and says why.

static void drop(Tensor *tensors, int count) {
    for (int i = 0; i < count; i++) {
        if (tensors[i]) torch.aoti_torch_delete_tensor_object(tensors[i]);
        tensors[i] = NULL;
    }
}

static bool allocate(const Shape *shape, const Arguments *given, Tensor *tensor, char **address) {
    return !torch.aoti_torch_empty_strided(shape->dims, shape->sizes, shape->strides, shape->dtype,
                                           given->device_type, given->device, tensor) &&
           !torch.torch_get_const_data_ptr(*tensor, address);
}

static bool read_stream(const Arguments *given, void **stream) {
    *stream = NULL;
    return given->device_type == DEVICE_CPU || !torch.aoti_torch_get_current_cuda_stream(given->device, stream);
}

static bool replay(const Call *call, const Arguments *given, Tensor *result) {
    char *buffers[MAX_BUFFERS] = {0};
    Tensor scratch[MAX_BUFFERS] = {0};
    void *stream, *label = NULL;
    if (torch.aoti_record_function_start) torch.aoti_record_function_start(call->label, NULL, NULL, 0, &label);
    bool is_fine = allocate(&call->result, given, result, &buffers[call->result_buffer]);
    for (const Input *input = call->inputs; is_fine && input < call->inputs + call->input_count; input++) {
        buffers[input->buffer] = given->addresses[input->argument];
        if (input->copy.dims)
            is_fine = allocate(&input->copy, given, &scratch[input->buffer], &buffers[input->buffer]) &&
                      !torch.aoti_torch_copy_(scratch[input->buffer], given->tensors[input->argument], 0);
    }
    if (is_fine && call->workspace.dims)
        is_fine = allocate(&call->workspace, given, &scratch[call->workspace_buffer],
                           &buffers[call->workspace_buffer]);
    is_fine = is_fine && read_stream(given, &stream) && !convtune_run(call->program, buffers, stream);
    drop(scratch, MAX_BUFFERS);  // PyTorch reuses memory in the order of the stream
    if (label) torch.aoti_record_function_end(label);
    if (!is_fine) drop(result, 1);
    return is_fine;
}

static Entry *look_up(const Arguments *given) {
    Entry *entry = convtune_acquire(given->key.words, given->key.count);
    void *stream;
    if (entry && entry->provisional &&
        (!read_stream(given, &stream) || convtune_is_capturing(entry->provisional, stream))) {
        convtune_release(entry);
        return NULL;
    }
    return entry;
}

static void finish(Entry *entry, bool has_served) {
    entry->served += has_served;
    convtune_release(entry);
}

// ---- A miss.

static _Thread_local Key missed;        // with no words where the call has no key
static _Thread_local char failure[1024];  // the message of what Python raised

const Key *convtune_missed_key(void) { return &missed; }
void convtune_fail(const char *message) { snprintf(failure, sizeof failure, "%s", message); }

static void note_miss(const Key *key, bool has_key) {
    memcpy(missed.words, key->words, key->count * sizeof *key->words);
    missed.count = has_key ? key->count : 0;
}

typedef struct { Tensor *tensors; int count; } Results;
static void drop_results(Results *results) { drop(results->tensors, results->count); }

// The shim would turn any exception into a plain RuntimeError. So Python catches it, and returns a tensor
// that raises it again when it is used, as it is here by a C++ function that lets exceptions through.
static void ask_python(const char *operator, Value *stack, int result_count) {
    char message[sizeof failure] = "convtune: the call could not be passed to Python";
    if (!torch.aoti_torch_call_dispatcher(operator, "", stack)) {
        if (!failure[0]) return;
        strcpy(message, failure);
        failure[0] = 0;
        __attribute__((cleanup(drop_results))) Results results = {(Tensor *)stack, result_count};
        torch.alias(results.tensors[0]);
    }
    torch.aoti_torch_check(false, __func__, "pytorch.c", __LINE__, message);
}

// ---- aten::_convolution. Every forward convolution comes down to it, and traced models call it directly.

enum { BENCHMARK = 9, DETERMINISTIC, CUDNN_ENABLED, ALLOW_TF32 };  // its last arguments

static Tensor pytorch_forward(const Arguments *given, const Value *stack) {
#define REF(list) (IntArrayRef){given->list.items, given->list.count}
    OptionalTensor bias = {given->tensors[2] ? *(void **)given->tensors[2] : NULL, given->tensors[2] != NULL};
    ReturnedTensor y = torch.native_convolution(
        given->tensors[0], given->tensors[1], &bias, REF(stride), REF(padding), REF(dilation), given->transposed,
        REF(output_padding), given->groups, stack[BENCHMARK], stack[DETERMINISTIC], stack[CUDNN_ENABLED],
        stack[ALLOW_TF32]);
    void **handle = torch.operator_new(sizeof y.impl);
    *handle = y.impl;
    return handle;
}

static void convolution(Value *stack, uint64_t argument_count, uint64_t result_count) {
    Arguments given;
    given.addresses[0] = given.addresses[1] = NULL;
    start_key(&given.key, FORWARD);
    bool has_key = read_tensor(&given, 0, stack[0]) && read_tensor(&given, 1, stack[1]) &&
                   read_tensor(&given, 2, unboxed(stack[2])) && read_geometry(&given, stack + 3);
    for (int flag = DETERMINISTIC; flag <= ALLOW_TF32; flag++) add(&given.key, stack[flag]);
    uint32_t policy = given.key.words[POLICY_WORD] = convtune_forward_policy(given.addresses[0], given.addresses[1]);

    Tensor y = NULL;
    bool is_pytorchs = has_key && policy % (1 << LEVEL_BITS) == LEVEL_OFF;
    Entry *entry = has_key && !is_pytorchs ? look_up(&given) : NULL;
    if (entry) {
        is_pytorchs = !entry->calls[0];
        finish(entry, is_pytorchs || replay(entry->calls[0], &given, &y));
    }
    if (!y && !is_pytorchs) {
        note_miss(&given.key, has_key);
        ask_python("convtune::missed_convolution", stack, 1);
        return;
    }
    {
        __attribute__((cleanup(release_arguments))) Owned owned = {stack, "TTtLLLIL"};
        if (!y) y = pytorch_forward(&given, stack);
    }
    stack[0] = (Value)y;
}

// ---- aten::convolution_backward.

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

// `results` are dx, dw and the bias's gradient.
static bool backward(const Call *const *calls, const Arguments *given, Tensor *results) {
#define ALL(list) given->list.items, given->list.count
    const int64_t *wanted = given->wanted.items;
    const Tensor *tensors = given->tensors;
    int32_t theirs[] = {wanted[0] && !calls[0], wanted[1] && !calls[1], wanted[2]};
    if (theirs[0] || theirs[1] || !(calls[0] || calls[1])) {
        // No bias_sizes: 2.11's shim reads them from freed memory, and only empty tensors need them.
        if ((given->device_type == DEVICE_CPU ? torch.aoti_torch_cpu_convolution_backward
                                              : torch.aoti_torch_cuda_convolution_backward)(
                tensors[0], tensors[1], tensors[2], NULL, 0, ALL(stride), ALL(padding), ALL(dilation),
                given->transposed, ALL(output_padding), given->groups, theirs, 3, &results[0], &results[1],
                &results[2]))
            return false;
    } else if (wanted[2] && !sum_over_pixels(tensors[0], &results[2])) {
        return false;
    }
    for (int i = 0; i < 2; i++) {
        if (!calls[i]) continue;
        drop(&results[i], 1);
        if (!replay(calls[i], given, &results[i])) return false;
    }
    for (int i = 0; i < 3; i++)
        if (!results[i]) torch.aoti_torch_new_uninitialized_tensor(&results[i]);
    return true;
}

static void convolution_backward(Value *stack, uint64_t argument_count, uint64_t result_count) {
    Arguments given;
    given.addresses[1] = given.addresses[2] = NULL;
    start_key(&given.key, BACKWARD);
    bool has_key = read_tensor(&given, 0, stack[0]) && read_tensor(&given, 1, stack[1]) &&
                   read_tensor(&given, 2, stack[2]) && read_geometry(&given, stack + 4) &&
                   read_list(&given.key, &given.wanted, stack[10]) && given.wanted.count == 3;
    given.key.words[POLICY_WORD] = convtune_backward_policy(given.addresses[1], given.addresses[2]);

    Tensor results[3] = {0};
    Entry *entry = has_key ? look_up(&given) : NULL;
    bool has_served = entry && backward(entry->calls, &given, results);
    if (entry) finish(entry, has_served);
    if (has_served) {
        release_arguments(&(Owned){stack, "TTTlLLLILIL"});
        memcpy(stack, results, sizeof results);
    } else {
        drop(results, 3);
        note_miss(&given.key, has_key);
        ask_python("convtune::missed_convolution_backward", stack, 3);
    }
}

// ---- convtune::replay(Tensor[] tensors, int number), for tuner.conv_* and fused layers.
// Python has numbered all that is not a tensor. The result is undefined where Python must go on.

static void direct(Value *stack, uint64_t argument_count, uint64_t result_count) {
    Arguments given;
    start_key(&given.key, DIRECT);
    add(&given.key, stack[1]);
    size_t count = 0;
    torch.torch_list_size(stack[0], &count);
    bool has_key = count <= MAX_BUFFERS;
    Value tensor;
    for (size_t i = 0; has_key && i < count; i++)
        has_key = !torch.torch_list_get_item(stack[0], i, &tensor) && read_tensor(&given, i, tensor);

    Tensor result = NULL;
    Entry *entry = has_key ? look_up(&given) : NULL;
    bool is_pytorchs = entry && !entry->calls[0];
    if (entry) finish(entry, is_pytorchs || replay(entry->calls[0], &given, &result));
    if (!result) {
        note_miss(&given.key, has_key);
        if (is_pytorchs) missed.count = -1;
        torch.aoti_torch_new_uninitialized_tensor(&result);
    }
    for (size_t i = 0; i < count; i++)
        if (!torch.torch_list_get_item(stack[0], i, &tensor)) torch.aoti_torch_delete_tensor_object((Tensor)tensor);
    torch.torch_delete_list(stack[0]);
    stack[0] = (Value)result;
}

// ---- Registration. Both functions give what `convtune_unregister` takes, or NULL.

static void *registered(const char *space, const char *dispatch_key, const char *name, BoxedKernel *kernel,
                        void *library) {
    if (!library && torch.aoti_torch_library_init_impl(space, dispatch_key, "pytorch.c", __LINE__, &library))
        return NULL;
    if (!torch.aoti_torch_library_impl(library, name, kernel)) return library;
    torch.aoti_torch_delete_library_object(library);
    return NULL;
}

void *convtune_register_direct(const char *dispatch_key) {
    return registered("convtune", dispatch_key, "replay", direct, NULL);
}

void *convtune_register_convolutions(const char *dispatch_key) {
    void *library = registered("aten", dispatch_key, "_convolution", convolution, NULL);
    return library ? registered("aten", dispatch_key, "convolution_backward", convolution_backward, library) : NULL;
}

void convtune_unregister(void *library) { torch.aoti_torch_delete_library_object(library); }

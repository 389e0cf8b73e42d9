// The kernel for PyTorch's dispatcher, which is the same for every operator. It builds a key, looks it up,
// allocates and runs a program, without Python. A miss goes to Python, which serves it and adds an entry.
// PyTorch raises by unwinding through these frames, so build with -fexceptions.

#include "pytorch.h"

#include <stdio.h>
#include <string.h>

struct Imports torch;

// Gives the name of the first import that is missing, or NULL.
const char *convtune_link(void *find(const char *)) {
#define FIND(result, name, ...) *(void **)&torch.name = find(#name);
#define REQUIRE(result, name, ...) if (!torch.name) return #name;
    IMPORTS(FIND) OPTIONAL_IMPORTS(FIND) IMPORTS(REQUIRE)
    return NULL;
}

typedef struct {  // __init__.py fills it in
    // A letter for each argument: Tensor and List, in lower case if optional, Array of tensors, Number,
    // Flags for three results, or Momentum. That can change with every call, and so is no part of the key.
    const char *kinds;
    const char *missed;  // the operator that serves a miss in Python. Without one, the results are undefined
    Fallback *fallback;
    void *pytorch_kernels[2];  // for the CPU and for CUDA. NULL where another library has overridden it
    int64_t result_count, is_backward, is_shared;  // the fallback of a shared one runs beside our calls
    int64_t x, w;  // the arguments that a backward pass has in common with its forward pass
} Operator;

// ---- Arguments, and the key: all that a choice or a bound call depends on.

enum { BACKEND_CUDA = 1, OPERATION_CONV = 1 };  // at::Float32Backend and at::Float32Op
enum { FULL_ALIGNMENT_BYTES = 16, MAX_KEY_WORDS = 32 + MAX_BUFFERS * (5 + 2 * MAX_DIMS) };
enum { MOMENTUM_POSITION = MAX_BUFFERS - 1 };
enum { OPERATOR_WORD, POLICY_WORD, FLAGS_WORD, HEADER_WORDS };

typedef struct { int64_t count, words[MAX_KEY_WORDS]; } Key;

static void add(Key *key, int64_t word) { key->words[key->count++] = word; }

// cuDNN enabled, deterministic cuDNN, deterministic algorithms, and above them the precision of fp32.
static int64_t flags(void) {
    void *context = torch.global_context();
    return torch.cudnn_enabled(context) | torch.cudnn_deterministic(context) << 1 |
           torch.deterministic_algorithms(context) << 2 |
           torch.float32_precision(context, BACKEND_CUDA, OPERATION_CONV) << 3;
}

static Value unboxed(Value optional) { return optional ? *(Value *)optional : 0; }

static char *float_bits(float number) { return (char *)(uintptr_t)(union { float f; uint32_t bits; }){number}.bits; }

// The readers give false for what a key cannot hold, and Python then serves the call.
static bool read_tensor(Arguments *given, Key *key, int at, Value value, bool is_optional) {
    Tensor tensor = (Tensor)value;
    bool is_defined = false;
    if (tensor) torch.aoti_torch_is_defined(tensor, &is_defined);  // conv2d passes an undefined bias, not None
    given->tensors[at] = is_defined ? tensor : NULL;
    if (!is_defined) return add(key, 0), is_optional;

    int64_t dims, *sizes, *strides;
    int32_t dtype, device_type, device;
    if (torch.aoti_torch_get_dim(tensor, &dims) || dims < 1 || dims > MAX_DIMS ||
        torch.aoti_torch_get_sizes(tensor, &sizes) || torch.aoti_torch_get_strides(tensor, &strides) ||
        torch.aoti_torch_get_dtype(tensor, &dtype) || torch.aoti_torch_get_device_type(tensor, &device_type) ||
        torch.aoti_torch_get_device_index(tensor, &device) ||
        torch.torch_get_const_data_ptr(tensor, &given->addresses[at]))
        return false;
    add(key, dims);
    add(key, dtype);
    add(key, device_type);
    add(key, device);
    add(key, given->addresses[at] ? (intptr_t)given->addresses[at] % FULL_ALIGNMENT_BYTES : -1);
    for (int64_t axis = 0; axis < dims; axis++) {
        add(key, sizes[axis]);
        add(key, strides[axis]);
    }
    if (device_type != DEVICE_CPU) given->device_type = device_type, given->device = device;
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

// Its tensors take the positions from 0, so an operator with an array has no other tensors.
static bool read_array(Arguments *given, Key *key, Value array) {
    size_t count = 0;
    Value tensor;
    bool is_fine = !torch.torch_list_size(array, &count) && count <= MOMENTUM_POSITION;
    for (size_t i = 0; is_fine && i < count; i++)
        is_fine = !torch.torch_list_get_item(array, i, &tensor) && read_tensor(given, key, i, tensor, false);
    return is_fine;
}

static bool read_arguments(const Operator *operator, Arguments *given, Key *key) {
    bool is_fine = true;
    for (int at = 0; is_fine && operator->kinds[at]; at++) {
        Value value = given->values[at];
        switch (operator->kinds[at]) {
        case 'T': is_fine = read_tensor(given, key, at, value, false); break;
        case 't': is_fine = read_tensor(given, key, at, unboxed(value), true); break;
        case 'A': is_fine = read_array(given, key, value); break;
        case 'L': is_fine = read_list(key, &given->lists[at], value); break;
        case 'F': is_fine = read_list(key, &given->lists[at], value) && given->lists[at].count == 3; break;
        case 'M': given->addresses[MOMENTUM_POSITION] = float_bits(real(value)); break;
        case 'N': add(key, value); break;
        }
    }
    return is_fine;
}

// A boxed kernel owns its arguments.
static void release_arguments(const char *kinds, const Value *values) {
    for (; *kinds; kinds++, values++) {
        bool is_optional = *kinds == 't' || *kinds == 'l';
        Value value = is_optional ? unboxed(*values) : *values, tensor;
        size_t count = 0;
        if (*kinds == 'A') torch.torch_list_size(value, &count);
        for (size_t i = 0; i < count; i++)
            if (!torch.torch_list_get_item(value, i, &tensor)) torch.aoti_torch_delete_tensor_object((Tensor)tensor);
        if (value && (*kinds == 'T' || *kinds == 't')) torch.aoti_torch_delete_tensor_object((Tensor)value);
        else if (value && *kinds != 'N' && *kinds != 'M') torch.torch_delete_list(value);
        if (is_optional) torch.operator_delete((void *)*values);
    }
}

// ---- A hit. These functions give false if anything fails. Python then makes the call again, and says why.

static void drop(Tensor *tensors, int count) {
    for (int i = 0; i < count; i++) {
        if (tensors[i]) torch.aoti_torch_delete_tensor_object(tensors[i]);
        tensors[i] = NULL;
    }
}

typedef struct { const Shape *shape; OptionalDevice device; Tensor *tensor; } Allocation;

static void allocate_on_gpu(int64_t begin, int64_t end, void *context) {
    const Allocation *wanted = context;
    const Shape *shape = wanted->shape;
    IntArrayRef sizes = {shape->sizes, shape->dims}, strides = {shape->strides, shape->dims};
    *wanted->tensor = handle_of(torch.empty_strided_cuda(sizes, strides, shape->dtype, wanted->device).impls[0]);
}

// On a GPU the shim goes through the dispatcher, which fills each tensor with NaN under deterministic
// algorithms. So this calls the allocator itself, as Inductor does. A loop of one step catches what it raises.
static bool allocate(const Shape *shape, const Arguments *given, Tensor *tensor, char **address) {
    Allocation wanted = {shape, {given->device_type, given->device, true}, tensor};
    bool has_failed = given->device_type != DEVICE_CPU && torch.empty_strided_cuda
                          ? torch.torch_parallel_for(0, 1, 1, allocate_on_gpu, &wanted)
                          : torch.aoti_torch_empty_strided(shape->dims, shape->sizes, shape->strides, shape->dtype,
                                                           given->device_type, given->device, tensor);
    return !has_failed && !torch.torch_get_const_data_ptr(*tensor, address);
}

static bool read_stream(const Arguments *given, void **stream) {
    *stream = NULL;
    return given->device_type == DEVICE_CPU || !torch.aoti_torch_get_current_cuda_stream(given->device, stream);
}

// Dense copies of the arguments, by position. They last the whole call, since all gradients read the same dy.
typedef struct { Tensor tensors[MAX_BUFFERS]; const Shape *shapes[MAX_BUFFERS]; } Copies;

static bool copy(const Array *array, const Arguments *given, Copies *copies, char **address) {
    Tensor *tensor = &copies->tensors[array->argument], source = given->tensors[array->argument];
    const Shape **shape = &copies->shapes[array->argument];
    if (*tensor && !memcmp(*shape, &array->shape, sizeof **shape))
        return !torch.torch_get_const_data_ptr(*tensor, address);
    drop(tensor, 1);
    *shape = &array->shape;
    return allocate(*shape, given, tensor, address) && !torch.aoti_torch_copy_(*tensor, source, 0);
}

static bool replay(const Call *call, const Arguments *given, Copies *copies, Tensor *results) {
    char *buffers[MAX_BUFFERS] = {0};
    Tensor scratch[MAX_BUFFERS] = {0};
    void *stream, *label = NULL;
    if (torch.aoti_record_function_start) torch.aoti_record_function_start(call->label, NULL, NULL, 0, &label);
    bool is_fine = true;
    for (const Array *array = call->arrays; is_fine && array < call->arrays + call->array_count; array++) {
        char *address = NULL;
        if (array->shape.dims && array->argument >= 0) {
            is_fine = copy(array, given, copies, &address);
        } else if (array->shape.dims) {
            Tensor *tensor = array->result < 0 ? &scratch[array->buffer] : &results[array->result];
            drop(tensor, 1);  // the fallback leaves an undefined one for each result that it skips
            is_fine = allocate(&array->shape, given, tensor, &address);
        } else if (array->is_updated) {  // a lazy clone stops sharing its memory
            is_fine = !torch.aoti_torch_get_data_ptr(given->tensors[array->argument], &address);
        } else {
            address = given->addresses[array->argument];
        }
        if (array->buffer >= 0) buffers[array->buffer] = address;
    }
    is_fine = is_fine && read_stream(given, &stream) && !torch.convtune_run(call->program, buffers, stream);
    drop(scratch, MAX_BUFFERS);  // PyTorch reuses memory in the order of the stream
    if (label) torch.aoti_record_function_end(label);
    return is_fine;
}

static Entry *look_up(const Arguments *given, const Key *key) {
    Entry *entry = torch.convtune_acquire(key->words, key->count);
    void *stream;
    if (entry && entry->temporary &&
        (!read_stream(given, &stream) || torch.convtune_is_capturing(entry->temporary, stream))) {
        entry->users--;
        return NULL;
    }
    return entry;
}

// ---- A miss.

static _Thread_local Key missed;          // with no words where the call has no key, or -1 where it was no miss
static _Thread_local char failure[1024];  // the message of what Python raised

const Key *convtune_missed_key(void) { return &missed; }
void convtune_fail(const char *message) { snprintf(failure, sizeof failure, "%s", message); }

typedef struct { Tensor *tensors; int count; } Results;
static void drop_results(Results *results) { drop(results->tensors, results->count); }

// The shim would turn any exception into a plain RuntimeError. So Python catches it, and returns a tensor
// that raises it again when it is used, as it is here by a C++ function that lets exceptions through.
static void ask_python(const Operator *operator, Value *stack) {
    char message[sizeof failure] = "convtune: the call could not be passed to Python";
    if (!torch.aoti_torch_call_dispatcher(operator->missed, "", stack)) {
        if (!failure[0]) return;
        strcpy(message, failure);
        failure[0] = 0;
        __attribute__((cleanup(drop_results))) Results results = {(Tensor *)stack, operator->result_count};
        torch.alias(results.tensors[0]);
    }
    torch.aoti_torch_check(false, __func__, "pytorch.c", __LINE__, message);
}

// ---- The kernel.

typedef struct { const char *kinds; const Value *values; Entry *entry; } Held;

static void release(Held *held) {
    if (held->entry) held->entry->users--;
    release_arguments(held->kinds, held->values);
}

static void restore_pause(bool *was_paused) { convtune_pause(*was_paused); }

// Releases the arguments, also if PyTorch's kernel raises, unless Python is going to need them.
static bool try_to_serve(const Operator *operator, const Arguments *given, Entry *entry, Tensor *results) {
    static const Call *const no_calls[3];
    __attribute__((cleanup(release))) Held held = {operator->kinds, given->values, entry};
    const Call *const *calls = entry ? entry->calls : no_calls;
    void *kernel = operator->pytorch_kernels[given->device_type != DEVICE_CPU];
    bool is_fine = true;
    if (operator->is_shared || (operator->fallback && !calls[0])) {
        // Paused, since `_convolution` calls `cudnn_convolution`, which is ours too.
        __attribute__((cleanup(restore_pause))) bool was_paused = convtune_pause(true);
        is_fine = (kernel || operator->is_shared) && operator->fallback(kernel, given, calls, results);
    }
    Copies copies = {0};
    for (int i = 0; i < 3; i++) is_fine = is_fine && (!calls[i] || replay(calls[i], given, &copies, results));
    drop(copies.tensors, MAX_BUFFERS);
    if (!is_fine) held.kinds = "";
    else if (entry) entry->served++;
    return is_fine;
}

static void serve(const Operator *operator, Value *stack) {
    Key key;
    Arguments given;
    given.values = stack, given.device_type = DEVICE_CPU, given.device = -1;
    given.addresses[operator->x] = given.addresses[operator->w] = NULL;
    key.count = HEADER_WORDS;
    bool has_key = read_arguments(operator, &given, &key);
    uint32_t policy = (operator->is_backward ? backward_policy : forward_policy)(given.addresses[operator->x],
                                                                                 given.addresses[operator->w]);
    key.words[OPERATOR_WORD] = (intptr_t)operator, key.words[POLICY_WORD] = policy, key.words[FLAGS_WORD] = flags();

    Tensor results[MAX_RESULTS] = {0};
    bool is_off = operator->fallback && policy % (1 << LEVEL_BITS) == LEVEL_OFF;
    Entry *entry = has_key && !is_off ? look_up(&given, &key) : NULL;
    if (has_key && (entry || is_off) && try_to_serve(operator, &given, entry, results)) {
        if (!operator->missed && !results[0]) missed.count = -1;
    } else {
        drop(results, MAX_RESULTS);
        memcpy(missed.words, key.words, key.count * sizeof *key.words);
        missed.count = has_key ? key.count : 0;
        if (operator->missed) return ask_python(operator, stack);
        release_arguments(operator->kinds, stack);
    }
    for (int i = 0; i < operator->result_count; i++) {
        if (!results[i]) torch.aoti_torch_new_uninitialized_tensor(&results[i]);
        stack[i] = (Value)results[i];
    }
}

// ---- Registration. A boxed kernel is told nothing of its operator, so each has a function of its own.

#define SLOTS(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)
static const Operator *operators[16];
#define DEFINE(slot) \
    static void kernel_##slot(Value *stack, uint64_t arguments, uint64_t results) { serve(operators[slot], stack); }
#define NAME(slot) kernel_##slot,
SLOTS(DEFINE)

// Gives what `convtune_unregister` takes, or NULL.
void *convtune_register(int slot, const Operator *operator, const char *space, const char *name, const char *key) {
    static BoxedKernel *const kernels[] = {SLOTS(NAME)};
    void *library;
    operators[slot] = operator;
    if (torch.aoti_torch_library_init_impl(space, key, "pytorch.c", __LINE__, &library)) return NULL;
    if (!torch.aoti_torch_library_impl(library, name, kernels[slot])) return library;
    torch.aoti_torch_delete_library_object(library);
    return NULL;
}

void convtune_unregister(void *library) { torch.aoti_torch_delete_library_object(library); }

// A driver and a cuBLASLt that only write down what they are given. A stream is the address of a Log.

#include <stdlib.h>
#include <string.h>

#include "replay.h"

typedef struct { int64_t used_bytes, is_capturing; char bytes[1 << 16]; } Log;

static _Thread_local void *contexts[4];
static _Thread_local int depth;

static void record(Log *log, const void *data, size_t size_bytes) {
    if (!log) return;
    memcpy(log->bytes + log->used_bytes, data, size_bytes);
    log->used_bytes += size_bytes;
}

int context_depth(void) { return depth; }
// A context's lowest byte is its device.
int get_device(int *device) { return *device = (uintptr_t)contexts[depth] & 0xff, !depth; }
int push_context(void *context) { return contexts[++depth] = context, 0; }
int pop_context(void **context) { return *context = contexts[depth--], 0; }
int is_capturing(Log *log, int *status) { return *status = log && log->is_capturing, 0; }

int replace_address(void *tensor_map, void *address) {
    memcpy(tensor_map, &address, sizeof address);
    return (uintptr_t)tensor_map % 64 != 0;  // CUDA_ERROR_INVALID_VALUE
}

// A function is the size of its parameters.
int launch(const LaunchConfig *config, void *function, void **params, void **extra) {
    record(config->stream, &contexts[depth], sizeof *contexts);
    record(config->stream, config, 7 * sizeof(uint32_t));
    record(config->stream, params[0], (size_t)function);
    return 0;
}

// An operation is the cell that holds its bias's address.
int set_attribute(void *operation, int attribute, void *value, size_t size_bytes) {
    return memcpy(operation, value, size_bytes), 0;
}

int matmul(void *handle, void **operation, void *alpha, void *a, void *a_layout, void *b, void *b_layout, void *beta,
           void *c, void *c_layout, void *d, void *d_layout, void *algorithm, void *workspace, size_t size_bytes,
           void *stream) {
    record(stream, (void *[]){*operation, a, b, c, d, workspace, (void *)size_bytes}, 7 * sizeof(void *));
    return 0;
}

// Uses an entry as pytorch.c does. Gives whether the key had one.
bool use_entry(Entry *(*acquire)(const int64_t *, int64_t), const int64_t *key) {
    Entry *entry = acquire(key, 2);
    if (!entry) return false;
    if (memcmp(entry->key, key, 2 * sizeof *key)) abort();
    entry->served++;
    entry->users--;
    return true;
}

int read_atomic(_Atomic int64_t *value) { return *value != 0; }

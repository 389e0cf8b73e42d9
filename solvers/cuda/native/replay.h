// A bound call as plain data. Python writes it once and keeps it alive; declarations.py reads this file.
// The library includes no header of CUDA, PyTorch or Python: every function that it calls is given by address.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_DIMS = 8, MAX_BUFFERS = 18 };

// A run gives 0, a CUresult, or one of these.
enum { CALLBACK_FAILED = -1, FIRST_CUBLAS_STATUS = 10000 };

typedef struct { uint64_t id; uint32_t value[16]; } LaunchAttribute;  // CUlaunchAttribute

typedef struct {  // CUlaunchConfig
    uint32_t grid[3], block[3], shared_bytes;
    void *stream;
    const LaunchAttribute *attributes;
    uint32_t attribute_count;
} LaunchConfig;

typedef struct {  // one GPU, and the driver's functions
    void *primary_context;
    int device;  // CUdevice
    int (*get_device)(int *device);
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*replace_address)(void *tensor_map, void *address);
    int (*launch)(const LaunchConfig *config, void *function, void **params, void **extra);
    int (*is_capturing)(void *stream, int *status);
} Driver;

// A run can give a number in place of a buffer's address, as the bits of a float.
enum { POINTER_PATCH, TENSOR_MAP_PATCH, FLOAT_PATCH };

typedef struct {  // a place in a kernel's parameters that takes a buffer's address
    int64_t at_bytes, buffer, offset_bytes, kind;
} Patch;

typedef struct {
    void *function;
    LaunchConfig config;
    const void *params;
    const Patch *patches;
    int64_t param_bytes, patch_count;
} Launch;

typedef struct {  // cublasLtMatmul's arguments, with buffers by number
    int (*matmul)(void *handle, void *operation, void *alpha, void *a, void *a_layout, void *b, void *b_layout,
                  void *beta, void *c, void *c_layout, void *d, void *d_layout, void *algorithm,
                  void *workspace, size_t workspace_bytes, void *stream);
    int (*set_attribute)(void *operation, int attribute, void *value, size_t size_bytes);
    void *handle, *operation, *alpha, *beta, *a_layout, *b_layout, *result_layout, *algorithm;
    int64_t a, b, added, result, bias, workspace;  // `bias` is negative where there is none
    int64_t bias_attribute, workspace_offset_bytes, workspace_bytes;
} Gemm;

typedef struct {  // one of the three
    const Launch *launch;
    const Gemm *gemm;
    bool (*callback)(char **buffers, void *stream);  // true for success
} Step;

typedef struct {
    const Driver *driver;  // NULL on the CPU
    const Step *steps;
    int64_t step_count;
} Program;

typedef struct {  // with no dims, nothing is allocated
    int64_t dims, dtype, sizes[MAX_DIMS], strides[MAX_DIMS];
} Shape;

typedef struct {  // an operand, a result or the workspace. A number is negative where it has no such place
    int64_t buffer, argument, result, is_updated;
    Shape shape;  // of what is allocated for it. An argument that has one is copied there
} Array;

typedef struct {  // a program, and the memory around it
    const Program *program;
    const char *label;  // for profilers
    const Array *arrays;
    int64_t array_count;
} Call;

typedef struct Entry {  // how to serve all calls with one key
    const int64_t *key;
    int64_t key_words;
    const Call *calls[3];        // one, or one each for dx, dw and dbias. NULL leaves it to the fallback
    const Driver *temporary;     // if set, a graph capture must not record this entry
    _Atomic int64_t served;      // calls so far
    _Atomic int64_t max_served;  // after this many, Python decides again
    _Atomic int64_t users;       // threads inside it: Python frees it only at 0
    struct Entry *next;
} Entry;

int convtune_run(const Program *program, char **buffers, void *stream);
bool convtune_is_capturing(const Driver *driver, void *stream);

void convtune_insert(Entry *entry);
void convtune_remove(Entry *entry);
Entry *convtune_acquire(const int64_t *key, int64_t key_words);

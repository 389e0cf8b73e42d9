// Runs a program's steps on given buffers. Threads may run one program at once.

#include "replay.h"

#include <pthread.h>
#include <string.h>

enum { TENSOR_MAP_ALIGNMENT_BYTES = 64 };

static int launch(const Driver *driver, const Launch *step, char **buffers, void *stream) {
    // The driver copies the parameters during the launch, so a copy on the stack needs no lock.
    _Alignas(TENSOR_MAP_ALIGNMENT_BYTES) char params[step->param_bytes];
    memcpy(params, step->params, step->param_bytes);
    for (int64_t i = 0; i < step->patch_count; i++) {
        const Patch *patch = &step->patches[i];
        uintptr_t address = (uintptr_t)buffers[patch->buffer] + patch->offset_bytes;
        if (patch->kind == TENSOR_MAP_PATCH) {
            int status = driver->replace_address(params + patch->at_bytes, (void *)address);
            if (status) return status;
        } else {
            memcpy(params + patch->at_bytes, &address, patch->kind == FLOAT_PATCH ? sizeof(float) : sizeof address);
        }
    }
    LaunchConfig config = step->config;
    config.stream = stream;
    return driver->launch(&config, step->function, (void *[]){params}, NULL);
}

static int multiply(const Gemm *gemm, char **buffers, void *stream) {
    // cuBLASLt takes the bias's address from the descriptor, which threads share.
    static pthread_mutex_t bias_lock = PTHREAD_MUTEX_INITIALIZER;
    bool has_bias = gemm->bias >= 0;
    int status = 0;
    if (has_bias) {
        pthread_mutex_lock(&bias_lock);
        status = gemm->set_attribute(gemm->operation, gemm->bias_attribute, &buffers[gemm->bias], sizeof *buffers);
    }
    void *workspace = (void *)((uintptr_t)buffers[gemm->workspace] + gemm->workspace_offset_bytes);
    if (!status)
        status = gemm->matmul(gemm->handle, gemm->operation, gemm->alpha, buffers[gemm->a], gemm->a_layout,
                              buffers[gemm->b], gemm->b_layout, gemm->beta, buffers[gemm->added],
                              gemm->result_layout, buffers[gemm->result], gemm->result_layout, gemm->algorithm,
                              workspace, gemm->workspace_bytes, stream);
    if (has_bias) pthread_mutex_unlock(&bias_lock);
    return status ? FIRST_CUBLAS_STATUS + status : 0;
}

// Stays in any context of this GPU: the default stream of another context would race with the caller's work.
// Another GPU may be current, though, or none in a new thread.
static int enter(const Driver *driver, bool *has_pushed) {
    int device;
    if (!driver || (!driver->get_device(&device) && device == driver->device)) return 0;
    int status = driver->push_context(driver->primary_context);
    *has_pushed = !status;
    return status;
}

static void leave(const Driver *driver, bool has_pushed) {
    void *context;
    if (has_pushed) driver->pop_context(&context);
}

int convtune_run(const Program *program, char **buffers, void *stream) {
    bool has_pushed = false;
    int status = enter(program->driver, &has_pushed);
    for (int64_t i = 0; !status && i < program->step_count; i++) {
        const Step *step = &program->steps[i];
        if (step->launch) status = launch(program->driver, step->launch, buffers, stream);
        else if (step->gemm) status = multiply(step->gemm, buffers, stream);
        else status = step->callback(buffers, stream) ? 0 : CALLBACK_FAILED;
    }
    leave(program->driver, has_pushed);
    return status;
}

// Asking about the default stream fails while another one captures, so a failure counts as yes.
bool convtune_is_capturing(const Driver *driver, void *stream) {
    bool has_pushed = false;
    int capture_status = 0;
    bool has_failed = enter(driver, &has_pushed) || driver->is_capturing(stream, &capture_status);
    leave(driver, has_pushed);
    return has_failed || capture_status;
}

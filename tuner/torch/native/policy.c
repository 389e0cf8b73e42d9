// The policy of a call: its level in the low bits, and the number of its tuner.options above them.

#include "pytorch.h"

static _Atomic uint32_t process_level;
static _Thread_local uint32_t thread_level;
static _Thread_local bool is_paused;  // PyTorch's kernels run, whatever the levels
static _Atomic bool has_thread_levels;

static const volatile bool *has_options;  // Python's flag: tuner.options has been used
static uint32_t (*options_number)(void);  // reads a ContextVar, and so takes the GIL

void convtune_watch_options(const bool *flag, uint32_t (*number)(void)) {
    has_options = flag;
    options_number = number;
}

void convtune_set_process_level(uint32_t level) { process_level = level; }

void convtune_set_thread_level(uint32_t level) {
    thread_level = level;
    if (!has_thread_levels) has_thread_levels = true;
}

bool convtune_pause(bool pauses) {
    bool was_paused = is_paused;
    is_paused = pauses;
    return was_paused;
}

static bool is_scoped(void) { return has_thread_levels || *has_options; }
static uint32_t own_policy(void) { return thread_level | (*has_options ? options_number() << LEVEL_BITS : 0); }

static uint32_t with_process_level(uint32_t policy) {
    uint32_t level = policy % (1 << LEVEL_BITS), least = process_level;
    return level < least ? policy - level + least : policy;
}

// A backward pass runs later, and in autograd's thread. So each forward call notes its policy under the
// addresses of x and w, which autograd hands back. The notes live in a set-associative cache. One that is
// evicted costs only speed: that gradient runs under the policy of its own thread.
enum { SET_BITS = 12, WAYS = 8, POLICY_BITS = 24 };
static _Atomic uint64_t notes[1 << SET_BITS][WAYS];  // a tag above a policy
static _Atomic uint32_t notes_made;

static _Atomic uint64_t *find_note(const char *x, const char *w, uint64_t *tag, _Atomic uint64_t **set) {
    uint64_t hash = (uintptr_t)x * 0x9E3779B97F4A7C15u;
    hash = ((hash ^ hash >> 32) + (uintptr_t)w) * 0x9E3779B97F4A7C15u;
    *set = notes[hash >> (64 - SET_BITS)];
    *tag = hash << SET_BITS >> POLICY_BITS;
    for (int way = 0; way < WAYS; way++)
        if ((*set)[way] >> POLICY_BITS == *tag) return &(*set)[way];
    return NULL;
}

uint32_t forward_policy(const char *x, const char *w) {
    if (is_paused) return LEVEL_OFF;
    if (!is_scoped()) return process_level;
    uint32_t policy = own_policy();
    uint64_t tag;
    _Atomic uint64_t *set, *note = find_note(x, w, &tag, &set);
    if (thread_level != LEVEL_SURVEY) *(note ? note : &set[notes_made++ % WAYS]) = tag << POLICY_BITS | policy;
    return with_process_level(policy);
}

uint32_t backward_policy(const char *x, const char *w) {
    if (is_paused) return LEVEL_OFF;
    if (!is_scoped()) return process_level;
    uint64_t tag;
    _Atomic uint64_t *set, *note = thread_level == LEVEL_SURVEY ? NULL : find_note(x, w, &tag, &set);
    return with_process_level(note ? *note % (1 << POLICY_BITS) : own_policy());
}

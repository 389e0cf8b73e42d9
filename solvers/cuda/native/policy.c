// The policy of a call: its level in the low bits, and the number of its tuner.options above them.

#include "pytorch.h"

_Atomic uint32_t convtune_process_level;
static _Thread_local uint32_t thread_level;
static _Atomic bool has_thread_levels;

static const volatile bool *has_options;  // Python's flag: tuner.options has been used
static uint32_t (*options_number)(void);  // reads a ContextVar, and so takes the GIL

void convtune_watch_options(const bool *flag, uint32_t (*number)(void)) {
    has_options = flag;
    options_number = number;
}

void convtune_set_thread_level(uint32_t level) {
    thread_level = level;
    if (!has_thread_levels) has_thread_levels = true;
}

static bool is_scoped(void) { return has_thread_levels || *has_options; }
static uint32_t own_policy(void) { return thread_level | (*has_options ? options_number() << LEVEL_BITS : 0); }

static uint32_t with_process_level(uint32_t policy) {
    uint32_t level = policy % (1 << LEVEL_BITS), least = convtune_process_level;
    return level < least ? policy - level + least : policy;
}

// A backward pass runs later, and in autograd's thread. So each forward call leaves a claim under the
// addresses of x and w, which autograd hands back. Claims live in a set-associative cache. One that is
// lost costs only speed: that gradient runs under the policy of its own thread.
enum { SET_BITS = 12, WAYS = 8, POLICY_BITS = 24 };
static _Atomic uint64_t claims[1 << SET_BITS][WAYS];  // a tag above a policy
static _Atomic uint32_t claims_made;

static _Atomic uint64_t *find_claim(const char *x, const char *w, uint64_t *tag, _Atomic uint64_t **set) {
    uint64_t hash = (uintptr_t)x * 0x9E3779B97F4A7C15u;
    hash = ((hash ^ hash >> 32) + (uintptr_t)w) * 0x9E3779B97F4A7C15u;
    *set = claims[hash >> (64 - SET_BITS)];
    *tag = hash << SET_BITS >> POLICY_BITS;
    for (int way = 0; way < WAYS; way++)
        if ((*set)[way] >> POLICY_BITS == *tag) return &(*set)[way];
    return NULL;
}

uint32_t convtune_forward_policy(const char *x, const char *w) {
    if (!is_scoped()) return convtune_process_level;
    uint32_t policy = own_policy();
    uint64_t tag;
    _Atomic uint64_t *set, *claim = find_claim(x, w, &tag, &set);
    if (thread_level != LEVEL_SURVEY) *(claim ? claim : &set[claims_made++ % WAYS]) = tag << POLICY_BITS | policy;
    return with_process_level(policy);
}

uint32_t convtune_backward_policy(const char *x, const char *w) {
    if (!is_scoped()) return convtune_process_level;
    uint64_t tag;
    _Atomic uint64_t *set, *claim = thread_level == LEVEL_SURVEY ? NULL : find_claim(x, w, &tag, &set);
    return with_process_level(claim ? *claim % (1 << POLICY_BITS) : own_policy());
}

// The hash table of entries. Python owns them, and bounds their number. The lock covers only the search.

#include <pthread.h>
#include <string.h>

#include "replay.h"

enum { BUCKET_BITS = 13 };

static Entry *buckets[1 << BUCKET_BITS];
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&table_lock); }
static void unlock(void) { pthread_mutex_unlock(&table_lock); }

// A child must not inherit the lock from a thread that it does not have.
__attribute__((constructor)) static void survive_forks(void) { pthread_atfork(lock, unlock, unlock); }

static Entry **bucket(const int64_t *key, int64_t key_words) {
    uint64_t hash = 0;
    for (int64_t i = 0; i < key_words; i++) hash = (hash + key[i]) * 0x9E3779B97F4A7C15u;  // Fibonacci hashing
    return &buckets[hash >> (64 - BUCKET_BITS)];
}

void convtune_insert(Entry *entry) {
    Entry **first = bucket(entry->key, entry->key_words);
    lock();
    entry->next = *first;
    *first = entry;
    unlock();
}

void convtune_remove(Entry *entry) {
    Entry **link = bucket(entry->key, entry->key_words);
    lock();
    while (*link && *link != entry) link = &(*link)->next;
    if (*link) *link = entry->next;
    unlock();
}

// The entry for a key, unless it has expired. It stays valid until the caller takes back its count in `users`.
Entry *convtune_acquire(const int64_t *key, int64_t key_words) {
    Entry **first = bucket(key, key_words);
    lock();
    Entry *entry = *first;
    while (entry && (entry->key_words != key_words || memcmp(entry->key, key, key_words * sizeof *key)))
        entry = entry->next;
    if (entry && entry->served >= entry->max_served) entry = NULL;
    if (entry) entry->users++;
    unlock();
    return entry;
}

#define MAX_THREADS 256

typedef void (*pool_work)(void *context, int thread);

/* Call work on up to `threads` threads, numbered from 0. Only thread 0 is certain to be called. */
void pool_run(pool_work work, void *context, int threads);

/* The libraries of one model share a pool: each is given the first one's ragtune_pool. */
typedef void (*pool_entry)(pool_work work, void *context, int threads);
void ragtune_pool(pool_work work, void *context, int threads);
void ragtune_use_pool(pool_entry other);

/* A small thread pool, linked into every CPU library.
 *
 * The caller always works too, and never waits for a thread to wake: a helper joins a job only while it is open.
 * Helpers spin for a moment after a job, since calls tend to come in runs, and then sleep.
 * One job runs at a time. A second caller does its work alone instead of waiting.
 */
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#define SPIN_NANOSECONDS 100000

static struct {
    pthread_mutex_t lock;
    pthread_cond_t wake;
    pthread_t threads[MAX_THREADS];
    int started;
    pool_work work;
    void *context;
    atomic_int seats;  /* how many more helpers the open job takes; a helper's seat is its thread number */
    atomic_int inside; /* helpers that may be using work and context */
    atomic_int caller_cpu;
    atomic_int sleepers, stopping, busy;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int called(void) { return pool.seats > 0 || pool.stopping; }

/* The system may wake a helper on the caller's own CPU, where spinning would hold the caller up. */
static void give_way(void) { sched_getcpu() == pool.caller_cpu ? (void)sched_yield() : relax(); }

static void wait_for_call(void) {
    for (long long until = now() + SPIN_NANOSECONDS; now() < until; give_way())
        if (called()) return;
    pthread_mutex_lock(&pool.lock);
    pool.sleepers++;
    while (!called()) pthread_cond_wait(&pool.wake, &pool.lock);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.lock);
}

/* The system may leave a helper on the caller's CPU for many calls, so it moves itself, before anyone waits for it.
 * It keeps the CPUs that it was allowed, or those that the program gives it meanwhile. */
static void step_aside(void) {
    int cpu = sched_getcpu();
    cpu_set_t allowed, others, current;
    if (cpu != pool.caller_cpu || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    others = allowed;
    CPU_CLR(cpu, &others);
    if (sched_setaffinity(0, sizeof others, &others) || sched_getaffinity(0, sizeof current, &current)) return;
    if (CPU_EQUAL(&current, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}

static void *help(void *unused) {
    for (wait_for_call(); !pool.stopping; wait_for_call()) {
        step_aside();
        pool.inside++;
        int seat = pool.seats;
        if (seat > 0 && atomic_compare_exchange_strong(&pool.seats, &seat, seat - 1)) pool.work(pool.context, seat);
        pool.inside--;
    }
    return unused;
}

static void wake_all(void) {
    pthread_mutex_lock(&pool.lock);
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.lock);
}

/* If the system refuses a thread, the job runs on those that there are. */
static void start(int helpers) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* signals are for the program's own threads */
    while (pool.started < helpers && pthread_create(&pool.threads[pool.started], 0, help, 0) == 0) pool.started++;
    pthread_sigmask(SIG_SETMASK, &before, 0);
}

static pool_entry borrowed;

void ragtune_use_pool(pool_entry other) { borrowed = other; }

void pool_run(pool_work work, void *context, int threads) {
    (borrowed ? borrowed : ragtune_pool)(work, context, threads);
}

void ragtune_pool(pool_work work, void *context, int threads) {
    if (threads < 2 || atomic_exchange(&pool.busy, 1)) {
        work(context, 0);
        return;
    }
    if (pool.started < threads - 1) start(threads - 1);
    pool.work = work;
    pool.context = context;
    pool.caller_cpu = sched_getcpu();
    pool.seats = threads - 1;
    if (pool.sleepers) wake_all();
    work(context, 0);
    pool.seats = 0;
    for (int spins = 0; pool.inside; spins++) spins < 2000 ? relax() : (void)sched_yield();
    pool.busy = 0;
}

void ragtune_stop(void) {
    pool.stopping = 1;
    wake_all();
    while (pool.started) pthread_join(pool.threads[--pool.started], 0);
    pool.stopping = 0;
}

/* A child of fork has none of the threads, and starts its own when it needs them. */
static void forget_threads(void) {
    pthread_mutex_init(&pool.lock, 0);
    pthread_cond_init(&pool.wake, 0);
    pool.started = pool.seats = pool.inside = pool.sleepers = pool.busy = 0;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, forget_threads); }

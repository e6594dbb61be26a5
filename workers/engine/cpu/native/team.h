// Threads that work through one job together, phase by phase.
//
// Every member runs the same function, and meets the same SHARE loops in the same order. A loop's
// items are dealt out in equal runs, so that each thread reads memory front to back, and a member
// that has finished its run takes from the others'. A loop ends when its last item is done, not
// when the last member arrives. So a slow core, or a thread that has lost its core to another
// program, holds nobody up. In turn, code between the loops must write nothing that is shared.

#include <sched.h>
#include <stdatomic.h>

#define MOST_MEMBERS 256
#define PATIENCE 4000  // Spins before a waiting thread offers its core to others.

typedef struct {
    _Alignas(64) atomic_long value;
} Counter;

// Both kinds of counter only grow: each loop counts on from the total of the loops before it.
typedef struct {
    Counter done, taken[MOST_MEMBERS];
} Team;

typedef struct {
    Team *team;
    long index, size, before, finished;
} Member;

typedef void Work(Member *me, const void *job);

#define SHARE(item, total) for (long item; (item = claim(me, total)) >= 0;)

static long claim(Member *me, long total) {
    for (long turn = 0; turn < me->size; turn++) {
        const long owner = (me->index + turn) % me->size;
        const long first = total * owner / me->size, end = total * (owner + 1) / me->size;
        atomic_long *counter = &me->team->taken[owner].value;
        for (long seen = atomic_load(counter);;) {
            const long taken = MAX(0, seen - me->before);
            if (first + taken >= end) break;
            if (atomic_compare_exchange_weak(counter, &seen, me->before + taken + 1)) {
                me->finished++;  // As it will be, when this member next claims.
                return first + taken;
            }
        }
    }
    if (me->finished) atomic_fetch_add(&me->team->done.value, me->finished);
    me->finished = 0;
    me->before += total;
    for (long spins = 0; atomic_load(&me->team->done.value) < me->before; spins++)
        if (spins > PATIENCE) sched_yield();
    return -1;
}

#ifdef _OPENMP
// These are torch's own threads. A second set would fight them for the cores as they spin.
#include <omp.h>

static void run_members(Team *team, long size, Work *work, const void *job) {
#pragma omp parallel num_threads(size)
    work(&(Member){team, omp_get_thread_num(), size, 0, 0}, job);
}
#else
#include <pthread.h>

static struct Pool {
    pthread_mutex_t one_job, lock;
    pthread_cond_t posted, left;
    long threads, serial, size, inside;  // A size of 0 means that no job is open.
    Team *team;
    Work *work;
    const void *job;
} pool;

static void empty_pool(void) {
    pool = (struct Pool){PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER,
                         PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void set_up_pool(void) {
    empty_pool();
    pthread_atfork(0, 0, empty_pool);  // Threads do not survive a fork.
}

static void *serve(void *index) {
    pthread_mutex_lock(&pool.lock);
    for (long served = 0;; served = pool.serial) {
        while (served == pool.serial || (long)index >= pool.size)
            pthread_cond_wait(&pool.posted, &pool.lock);
        Member me = {pool.team, (long)index, pool.size, 0, 0};
        pool.inside++;
        pthread_mutex_unlock(&pool.lock);
        pool.work(&me, pool.job);
        pthread_mutex_lock(&pool.lock);
        if (!--pool.inside) pthread_cond_signal(&pool.left);
    }
    return 0;
}

static void run_members(Team *team, long size, Work *work, const void *job) {
    pthread_mutex_lock(&pool.one_job);
    pthread_mutex_lock(&pool.lock);
    for (pthread_t thread; pool.threads + 1 < size; pool.threads++)
        if (pthread_create(&thread, 0, serve, (void *)(pool.threads + 1))) break;
    pool.serial++, pool.size = size, pool.team = team, pool.work = work, pool.job = job;
    pthread_cond_broadcast(&pool.posted);
    pthread_mutex_unlock(&pool.lock);

    work(&(Member){team, 0, size, 0, 0}, job);

    pthread_mutex_lock(&pool.lock);
    pool.size = 0;
    while (pool.inside) pthread_cond_wait(&pool.left, &pool.lock);
    pthread_mutex_unlock(&pool.lock);
    pthread_mutex_unlock(&pool.one_job);
}
#endif

static void run_team(long threads, Work *work, const void *job) {
    Team team;
    threads = MIN(threads, MOST_MEMBERS);
    memset(&team, 0, (1 + threads) * sizeof(Counter));
    run_members(&team, threads, work, job);
}

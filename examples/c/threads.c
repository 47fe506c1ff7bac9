/* Runs a large batch on one thread and on four, and checks that the results are the same.
 * The threads are OpenMP's if it is built with -fopenmp, and otherwise libtensorlift_pool's. */
#include <stdio.h>

#include "batched.h"

#ifdef _OPENMP
static void parallel_for(void *pool, tensorlift_task task, const void *job, int64_t tasks,
                         int64_t workers) {
    (void)pool;
#pragma omp parallel for num_threads(workers)
    for (int64_t worker = 0; worker < workers; worker++)
        task(job, tasks * worker / workers, tasks * (worker + 1) / workers, worker);
}
#endif

enum { BATCH = 500, PIXELS = 16 * 16, THREADS = 4 };
static float images[BATCH * PIXELS], embeddings[BATCH * 16];

static void classify(tensorlift_context context, float *chances) {
    tensorlift_status status = batched_sizes(BATCH, context.workers, &context.scratch_bytes, NULL);
    if (status == TENSORLIFT_OK) {
        context.scratch = malloc(context.scratch_bytes);
        status = batched_run(&context, BATCH, images, chances, embeddings);
        free(context.scratch);
    }
    if (status != TENSORLIFT_OK) {
        fprintf(stderr, "%s\n", batched_message(status));
        exit(1);
    }
}

int main(void) {
    static float alone[BATCH * 3], together[BATCH * 3];
    for (int pixel = 0; pixel < BATCH * PIXELS; pixel++) images[pixel] = rand() % 5 == 0;

    tensorlift_context context = tensorlift_make_context(NULL, 0);
    classify(context, alone);
#ifdef _OPENMP
    context.workers = THREADS;
    context.parallel_for = parallel_for;
    classify(context, together);
#else
    tensorlift_start_pool(&context, THREADS);
    classify(context, together);
    tensorlift_stop_pool(&context);
#endif

    int differ = memcmp(alone, together, sizeof alone) != 0;
    puts(differ ? "the results differ" : "the results are the same");
    return differ;
}

/* What all models share. Several headers can be included together. */
#ifndef TENSORLIFT_ABI_VERSION
#define TENSORLIFT_ABI_VERSION 1

/* Zero for success. The model's `message` function gives the cause of any other. */
typedef int32_t tensorlift_status;

/* The kind of a status: one of the constants below. */
#define TENSORLIFT_FAULT(status) ((status) & 0xff)
enum {
    TENSORLIFT_OK = 0,
    TENSORLIFT_FAULT_CPU = 1,        /* the processor lacks a feature */
    TENSORLIFT_FAULT_ARGUMENT = 2,   /* a pointer is null, or the scratch is too small */
    TENSORLIFT_FAULT_SHAPE = 3,      /* extents are out of range or disagree */
    TENSORLIFT_FAULT_OVERFLOW = 4,   /* a size does not fit in 63 bits */
    TENSORLIFT_FAULT_CHECK = 5,      /* bad data, such as an index out of range */
    TENSORLIFT_FAULT_ALLOCATION = 6, /* the allocator failed or is missing */
    TENSORLIFT_FAULT_ENTROPY = 7,    /* the source of entropy failed or is missing */
    TENSORLIFT_FAULT_STATE = 8       /* the state is not this model's */
};

/* Element types, with ONNX's codes. A bool is a byte that is 0 or 1. */
enum {
    TENSORLIFT_F32 = 1, TENSORLIFT_U8 = 2, TENSORLIFT_I8 = 3, TENSORLIFT_U16 = 4,
    TENSORLIFT_I16 = 5, TENSORLIFT_I32 = 6, TENSORLIFT_I64 = 7, TENSORLIFT_BOOL = 9,
    TENSORLIFT_F16 = 10, TENSORLIFT_F64 = 11, TENSORLIFT_U32 = 12, TENSORLIFT_U64 = 13,
    TENSORLIFT_C64 = 14, TENSORLIFT_BF16 = 16
};

/* Runs the tasks from `begin` up to `end` of a job, in the workspace of `worker`. */
typedef void (*tensorlift_task)(const void *job, int64_t begin, int64_t end, int64_t worker);

/* The memory and services that a call uses. Members that are not needed may be zero.
 * Calls can run at the same time if they share neither scratch nor state. */
typedef struct tensorlift_context {
    /* Memory for one call, with any alignment and contents. */
    void *scratch;
    size_t scratch_bytes;

    /* The variables of one instance, set up by the model's `init_state`. */
    void *state;

    /* Threads. `parallel_for` runs each of `tasks` once, in any ranges, and returns when all are
     * done. Calls of `task` that overlap in time have different worker numbers, below its
     * `workers`. Results do not depend on any of this. */
    int64_t workers;
    void (*parallel_for)(void *pool, tensorlift_task task, const void *job, int64_t tasks,
                         int64_t workers);
    void *pool;

    /* Used only for sizes that depend on data, and only on the calling thread. */
    void *(*allocate)(void *allocator, size_t bytes);
    void (*release)(void *allocator, void *block);
    void *allocator;

    /* Used only for random numbers without a seed. It works like POSIX's `getentropy`. */
    int (*entropy)(void *destination, size_t bytes);

    /* For profiles: called before each kernel with `workers` at 0, and again after it.
     * `launch` is a position in the descriptor's `launches`. */
    void (*observe)(void *observer, int64_t launch, int64_t workers, int64_t operations,
                    int64_t traffic);
    void *observer;
} tensorlift_context;

/* Checks the inputs' extents, and gives the scratch that `workers` need and the outputs' extents.
 * An array of extents holds those of all inputs, or of all outputs, end to end. One that depends on
 * data is given as -1. Results may be null, and so may `input_extents` if none is symbolic. */
typedef tensorlift_status tensorlift_query(const int64_t *input_extents, int64_t workers,
                                           size_t *scratch_bytes, int64_t *output_extents);

/* Runs an entry point. Tensors are row-major and aligned to one element, and outputs overlap
 * nothing. For an `allocated` output, the call stores in `outputs` a block that the caller then
 * releases, or null if it is empty. A call that fails changes no state and keeps no memory. */
typedef tensorlift_status tensorlift_call(const tensorlift_context *context,
                                          const void *const *inputs, const int64_t *input_extents,
                                          void **outputs, int64_t *output_extents);

/* A number and null, or -1 and a name or formula. */
typedef struct tensorlift_extent {
    int64_t value;
    const char *formula;
} tensorlift_extent;

typedef struct tensorlift_tensor {
    const char *name;
    uint64_t dtype;
    const tensorlift_extent *shape;
    size_t rank;
    const char *encoding; /* null, or the narrow format of which each byte holds one element */
    uint64_t allocated;   /* whether this is an output whose size depends on data */
} tensorlift_tensor;

typedef struct tensorlift_entry {
    const char *name;
    const tensorlift_tensor *inputs;
    size_t input_count;
    const tensorlift_tensor *outputs;
    size_t output_count;
    /* Scratch is scratch_bytes + workers * worker_bytes. Both are -1 if it depends on extents. */
    int64_t scratch_bytes;
    int64_t worker_bytes;
    uint64_t uses_entropy;
    tensorlift_query *query;
    tensorlift_call *call;
} tensorlift_entry;

/* A variable. Between calls it can be read and written at `offset` in state memory. */
typedef struct tensorlift_state {
    tensorlift_tensor tensor;
    size_t offset;
    size_t bytes;
    const void *initial; /* null for zeros */
} tensorlift_state;

typedef struct tensorlift_property {
    const char *key;
    const char *value;
} tensorlift_property;

/* A place where a kernel is called, with the names of the operators that were fused into it. */
typedef struct tensorlift_launch {
    const char *kernel;
    const char *const *labels;
    size_t label_count;
} tensorlift_launch;

/* All about a model. Compare `version` with TENSORLIFT_ABI_VERSION before reading the rest. */
typedef struct tensorlift_descriptor {
    uint64_t version;
    const char *name;
    const char *triple;
    const char *const *cpu_features;
    size_t cpu_feature_count;
    const tensorlift_entry *entries;
    size_t entry_count;
    const tensorlift_state *states;
    size_t state_count;
    const tensorlift_property *metadata;
    size_t metadata_count;
    const tensorlift_launch *launches;
    size_t launch_count;
    size_t weight_bytes;
    size_t state_bytes;
    tensorlift_status (*check_cpu)(void);
    const char *(*message)(tensorlift_status status);
    void (*init_state)(void *state);
    tensorlift_status (*restore_state)(void *state, const void *saved, size_t bytes);
} tensorlift_descriptor;

static inline void *tensorlift_malloc(void *allocator, size_t bytes) {
    (void)allocator;
    return malloc(bytes);
}

static inline void tensorlift_free(void *allocator, void *block) {
    (void)allocator;
    free(block);
}

/* A context for one thread, whose allocator is `malloc`. */
static inline tensorlift_context tensorlift_make_context(void *scratch, size_t scratch_bytes) {
    tensorlift_context context;
    memset(&context, 0, sizeof context);
    context.scratch = scratch;
    context.scratch_bytes = scratch_bytes;
    context.workers = 1;
    context.allocate = tensorlift_malloc;
    context.release = tensorlift_free;
    return context;
}

/* Optional, from libtensorlift_pool. The first gives a context a pool of `threads`, counting the
 * caller, or of one for each usable core if that is 0. Copies of the context share the pool. */
void tensorlift_start_pool(tensorlift_context *context, int64_t threads);
void tensorlift_stop_pool(tensorlift_context *context);

#elif TENSORLIFT_ABI_VERSION != 1
#error "this header and an earlier one are of different versions of tensorlift's interface"
#endif

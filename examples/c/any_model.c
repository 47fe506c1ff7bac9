/* Runs any shared object from its descriptor alone, as a binding to another language would.
 *
 *     any_model MODEL.so [SECONDS] < inputs > outputs
 *
 * Both streams hold one tensor after another: its extents as int64_t, and then its elements.
 * With SECONDS, it then repeats the call for about that long, and prints one call's time to stderr.
 * Every model's header declares the common types, so build with `-include` and any of them. */
#include <dlfcn.h>
#include <stdio.h>
#include <time.h>

#ifndef TENSORLIFT_ABI_VERSION
#error "include the header of any model first"
#endif
#include <sys/random.h>

static void require(int condition, const char *cause) {
    if (condition) return;
    fprintf(stderr, "%s\n", cause);
    exit(1);
}

static void *allocate(size_t bytes) {
    void *block = malloc(bytes + 1);
    require(block != NULL, "out of memory");
    return block;
}

static size_t byte_count(const tensorlift_tensor *tensor, const int64_t *extents) {
    /* By element type. */
    static const size_t sizes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 8, 0, 2};
    size_t bytes = sizes[tensor->dtype];
    for (size_t axis = 0; axis < tensor->rank; axis++)
        require(!__builtin_mul_overflow(bytes, extents[axis], &bytes), "an extent is out of range");
    return bytes;
}

static int64_t *allocate_extents(const tensorlift_tensor *tensors, size_t count) {
    size_t total = 0;
    for (size_t index = 0; index < count; index++) total += tensors[index].rank;
    return allocate(total * sizeof(int64_t));
}

static void *read_tensor(const tensorlift_tensor *tensor, int64_t *extents) {
    require(fread(extents, sizeof *extents, tensor->rank, stdin) == tensor->rank, "too few inputs");
    size_t bytes = byte_count(tensor, extents);
    void *elements = allocate(bytes);
    require(fread(elements, 1, bytes, stdin) == bytes, "an input is cut short");
    return elements;
}

static const tensorlift_descriptor *load(const char *path) {
    const tensorlift_descriptor *(*describe)(void);
    void *library = dlopen(path, RTLD_NOW);
    if (!library) require(0, dlerror());
    *(void **)&describe = dlsym(library, "tensorlift_describe");
    require(describe && describe()->version == TENSORLIFT_ABI_VERSION, "not a model of this version");
    return describe();
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int count, char **arguments) {
    require(count == 2 || count == 3, "usage: any_model MODEL.so [SECONDS] < inputs > outputs");
    const tensorlift_descriptor *model = load(arguments[1]);
    const tensorlift_entry *entry = &model->entries[0];

    const void **inputs = allocate(entry->input_count * sizeof *inputs);
    int64_t *input_extents = allocate_extents(entry->inputs, entry->input_count);
    for (size_t index = 0, axis = 0; index < entry->input_count; axis += entry->inputs[index++].rank)
        inputs[index] = read_tensor(&entry->inputs[index], input_extents + axis);

    size_t scratch_bytes;
    int64_t *extents = allocate_extents(entry->outputs, entry->output_count);
    tensorlift_status status = entry->query(input_extents, 1, &scratch_bytes, extents);
    require(status == TENSORLIFT_OK, model->message(status));
    void **outputs = allocate(entry->output_count * sizeof *outputs);
    for (size_t index = 0, axis = 0; index < entry->output_count; axis += entry->outputs[index++].rank)
        if (!entry->outputs[index].allocated)
            outputs[index] = allocate(byte_count(&entry->outputs[index], extents + axis));

    tensorlift_context context = tensorlift_make_context(allocate(scratch_bytes), scratch_bytes);
    context.entropy = getentropy;
    context.state = allocate(model->state_bytes);
    model->init_state(context.state);
    status = entry->call(&context, inputs, input_extents, outputs, extents);
    require(status == TENSORLIFT_OK, model->message(status));

    for (size_t index = 0, axis = 0; index < entry->output_count; axis += entry->outputs[index++].rank) {
        size_t bytes = byte_count(&entry->outputs[index], extents + axis);
        fwrite(extents + axis, sizeof *extents, entry->outputs[index].rank, stdout);
        if (bytes) fwrite(outputs[index], 1, bytes, stdout);
    }
    require(fflush(stdout) == 0 && !ferror(stdout), "cannot write the outputs");

    for (size_t calls = 1; count == 3; calls *= 2) {
        double began = seconds();
        for (size_t call = 0; call < calls; call++) {
            for (size_t index = 0; index < entry->output_count; index++)
                if (entry->outputs[index].allocated) free(outputs[index]);
            status = entry->call(&context, inputs, input_extents, outputs, extents);
            require(status == TENSORLIFT_OK, model->message(status));
        }
        double elapsed = seconds() - began;
        if (elapsed < atof(arguments[2]) / 2) continue;
        fprintf(stderr, "%g us\n", 1e6 * elapsed / calls);
        break;
    }
    return 0;
}

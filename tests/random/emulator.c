// Calls a model on the inputs that arrive on standard input, and prints a record as host.rs does.
// Each input is its element size, its extents and its bytes. Every buffer ends at a guard page.

#include <dlfcn.h>
#include <stdio.h>
#include <sys/mman.h>

#include "model.h"

enum { GUARD = 65536, MAX_PORTS = 256, MAX_EXTENTS = 4096 };

static void *guarded(size_t bytes) {
    size_t span = (bytes + GUARD - 1) / GUARD * GUARD;
    char *map = mmap(NULL, span + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (map == MAP_FAILED || (span && mprotect(map + GUARD, span, PROT_READ | PROT_WRITE))) abort();
    return memset(map + GUARD + span - bytes, 0xff, bytes);
}

static void *allocate(void *allocator, size_t bytes) {
    (void)allocator;
    return guarded((bytes + 63) / 64 * 64);
}

static void release(void *allocator, void *block) {
    (void)allocator;
    (void)block;
}

static void take(void *destination, size_t bytes) {
    if (fread(destination, 1, bytes, stdin) != bytes) abort();
}

static int64_t word(void) {
    int64_t value;
    take(&value, sizeof value);
    return value;
}

static size_t bytes_of(size_t size, const int64_t *extents, size_t rank) {
    while (rank--) size *= extents[rank];
    return size;
}

// `sizes` are those of the outputs' elements.
static void call(const tensorlift_entry *entry, void *state, const int64_t *sizes) {
    const void *inputs[MAX_PORTS];
    void *outputs[MAX_PORTS];
    int64_t input_extents[MAX_EXTENTS], output_extents[MAX_EXTENTS], *extents = input_extents;
    for (size_t i = 0; i < entry->input_count; extents += entry->inputs[i++].rank) {
        size_t size = word();
        take(extents, entry->inputs[i].rank * sizeof *extents);
        size_t bytes = bytes_of(size, extents, entry->inputs[i].rank);
        void *input = guarded(bytes);
        take(input, bytes);
        inputs[i] = input;
    }
    size_t scratch_bytes;
    int64_t status = entry->query(input_extents, 1, &scratch_bytes, output_extents);
    if (status == 0) {
        extents = output_extents;
        for (size_t i = 0; i < entry->output_count; extents += entry->outputs[i++].rank) {
            const tensorlift_tensor *output = &entry->outputs[i];
            outputs[i] = output->allocated ? NULL : guarded(bytes_of(sizes[i], extents, output->rank));
        }
        tensorlift_context context = tensorlift_make_context(guarded(scratch_bytes), scratch_bytes);
        context.state = state;
        context.allocate = allocate;
        context.release = release;
        status = entry->call(&context, inputs, input_extents, outputs, output_extents);
    }
    fwrite(&status, sizeof status, 1, stdout);
    extents = output_extents;
    for (size_t i = 0; status == 0 && i < entry->output_count; extents += entry->outputs[i++].rank) {
        fwrite(extents, sizeof *extents, entry->outputs[i].rank, stdout);
        fwrite(outputs[i], 1, bytes_of(sizes[i], extents, entry->outputs[i].rank), stdout);
    }
}

int main(int count, char **arguments) {
    void *library = count == 2 ? dlopen(arguments[1], RTLD_NOW) : NULL;
    if (!library) return fprintf(stderr, "%s\n", dlerror());
    const tensorlift_descriptor *(*describe)(void) = dlsym(library, "tensorlift_describe");
    const tensorlift_descriptor *model = describe();
    const tensorlift_entry *entry = model->entries;
    if (entry->input_count > MAX_PORTS || entry->output_count > MAX_PORTS) abort();
    void *state = allocate(NULL, model->state_bytes);
    model->init_state(state);
    int64_t sizes[MAX_PORTS];
    take(sizes, entry->output_count * sizeof *sizes);
    for (int64_t calls = word(); calls > 0; calls--) call(entry, state, sizes);
    return 0;
}

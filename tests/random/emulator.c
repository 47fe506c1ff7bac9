// Serves the requests of emulator.rs: loads the shared object that it is given anew for each, makes
// a series of calls as host.rs does, and answers with the length and the bytes of the record.

#include <dlfcn.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "model.h"

enum { GUARD = 65536, MAX_PORTS = 1024, MAX_EXTENTS = 8192, MAX_MAPS = 1 << 16 };

static struct {
    int64_t guard_after, poison, workers;
} setting;

static struct {
    char *start;
    size_t bytes;
} maps[MAX_MAPS];
static size_t map_count;

static void *guarded(size_t bytes, size_t alignment) {
    size_t span = (bytes + GUARD - 1) / GUARD * GUARD;
    char *map = mmap(NULL, span + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (map == MAP_FAILED || map_count == MAX_MAPS) abort();
    if (span && mprotect(map + GUARD, span, PROT_READ | PROT_WRITE)) abort();
    maps[map_count].start = map;
    maps[map_count++].bytes = span + 2 * GUARD;
    size_t gap = setting.guard_after ? span - (bytes + alignment - 1) / alignment * alignment : 0;
    return memset(map + GUARD + gap, setting.poison, bytes);
}

static void unmap_down_to(size_t count) {
    for (; map_count > count; map_count--) munmap(maps[map_count - 1].start, maps[map_count - 1].bytes);
}

static void *allocate(void *allocator, size_t bytes) {
    (void)allocator;
    return guarded(bytes, 64);
}

static void release(void *allocator, void *block) {
    (void)allocator;
    (void)block;
}

// Runs the tasks last to first, a few at a time, as changing workers.
static void backwards(void *pool, tensorlift_task task, const void *job, int64_t tasks, int64_t workers) {
    (void)pool;
    for (int64_t end = tasks, turn = 0; end > 0; turn++) {
        int64_t begin = end > 1 + turn % 3 ? end - 1 - turn % 3 : 0;
        task(job, begin, end, turn % workers);
        end = begin;
    }
}

static void *take(void *destination, size_t bytes) {
    if (fread(destination, 1, bytes, stdin) != bytes) abort();
    return destination;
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

static void call(const tensorlift_entry *entry, void *state, FILE *record) {
    const void *inputs[MAX_PORTS];
    void *outputs[MAX_PORTS];
    int64_t sizes[MAX_PORTS], input_extents[MAX_EXTENTS], output_extents[MAX_EXTENTS];
    int64_t *extents = input_extents;
    if (entry->input_count > MAX_PORTS || entry->output_count > MAX_PORTS) abort();
    for (size_t i = 0; i < entry->input_count; extents += entry->inputs[i++].rank) {
        size_t alignment = word(), bytes = word();
        take(extents, entry->inputs[i].rank * sizeof *extents);
        inputs[i] = take(guarded(bytes, alignment), bytes);
    }
    take(sizes, entry->output_count * sizeof *sizes);
    size_t scratch_bytes;
    int64_t status = entry->query(input_extents, setting.workers, &scratch_bytes, output_extents);
    if (status == 0) {
        extents = output_extents;
        for (size_t i = 0; i < entry->output_count; extents += entry->outputs[i++].rank) {
            const tensorlift_tensor *output = &entry->outputs[i];
            outputs[i] = output->allocated ? NULL : guarded(bytes_of(sizes[i], extents, output->rank), 1);
        }
        tensorlift_context context = tensorlift_make_context(guarded(scratch_bytes, 1), scratch_bytes);
        context.state = state;
        context.workers = setting.workers;
        context.parallel_for = backwards;
        context.allocate = allocate;
        context.release = release;
        context.entropy = getentropy;
        unsigned mode = __builtin_aarch64_get_fpcr();
        status = entry->call(&context, inputs, input_extents, outputs, output_extents);
        if (__builtin_aarch64_get_fpcr() != mode) abort();
    }
    fwrite(&status, sizeof status, 1, record);
    extents = output_extents;
    for (size_t i = 0; status == 0 && i < entry->output_count; extents += entry->outputs[i++].rank) {
        fwrite(extents, sizeof *extents, entry->outputs[i].rank, record);
        fwrite(outputs[i], 1, bytes_of(sizes[i], extents, entry->outputs[i].rank), record);
    }
}

static void series(const tensorlift_descriptor *model) {
    char *bytes;
    size_t length;
    FILE *record = open_memstream(&bytes, &length);
    take(&setting, sizeof setting);
    void *state = allocate(NULL, model->state_bytes);
    model->init_state(state);
    for (int64_t calls = word(); calls > 0; calls--) {
        call(&model->entries[word()], state, record);
        unmap_down_to(1);
    }
    unmap_down_to(0);
    fclose(record);
    fwrite(&length, sizeof length, 1, stdout);
    fwrite(bytes, 1, length, stdout);
    fflush(stdout);
    free(bytes);
}

int main(int count, char **arguments) {
    int64_t series_count;
    while (count == 2 && fread(&series_count, sizeof series_count, 1, stdin) == 1) {
        alarm(60);
        void *library = dlopen(arguments[1], RTLD_NOW);
        if (!library) return fprintf(stderr, "%s\n", dlerror());
        const tensorlift_descriptor *(*describe)(void) = dlsym(library, "tensorlift_describe");
        while (series_count--) series(describe());
        // The answer is complete only once the file may be overwritten.
        dlclose(library);
        alarm(0);
        putchar(0);
        fflush(stdout);
    }
    return 0;
}

/* Goes on training the net that main.rs exported, from the state that it saved. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "digits.h"

enum { PIXELS = 64, BATCH = 32, MOST = 8192, EPOCHS = 3 };

typedef struct {
    float images[MOST][PIXELS];
    int32_t labels[MOST];
    int count;
} digit_set;

static digit_set training, held_out;

static void require(int holds, const char *message) {
    if (holds) return;
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static void check(tensorlift_status status) { require(status == TENSORLIFT_OK, digits_message(status)); }

/* Every fifth line is held out, as in main.rs. */
static void read_digits(const char *path) {
    FILE *file = fopen(path, "r");
    require(file != NULL, "cannot open the digits");
    for (int line = 0; line < MOST; line++) {
        digit_set *set = line % 5 == 0 ? &held_out : &training;
        int fields = 0;
        while (fields < PIXELS && fscanf(file, "%f,", &set->images[set->count][fields]) == 1) fields++;
        if (fields < PIXELS || fscanf(file, "%d", &set->labels[set->count]) != 1) break;
        set->count++;
    }
    fclose(file);
    require(training.count >= BATCH, "there are too few digits");
}

static double accuracy(void *state) {
    static int32_t digits[MOST];
    size_t bytes;
    int64_t shape[1];
    check(digits_predict_sizes(held_out.count, 1, &bytes, shape));
    tensorlift_context context = tensorlift_make_context(malloc(bytes), bytes);
    context.state = state;
    check(digits_predict_run(&context, held_out.count, held_out.images[0], digits));
    free(context.scratch);
    int right = 0;
    for (int item = 0; item < held_out.count; item++) right += digits[item] == held_out.labels[item];
    return 100.0 * right / held_out.count;
}

int main(int count, char **arguments) {
    static char saved[DIGITS_STATE_BYTES], scratch[DIGITS_TRAIN_SCRATCH_BYTES(1)];
    require(count == 4, "usage: train DIGITS.csv OLD.state NEW.state");
    read_digits(arguments[1]);

    FILE *file = fopen(arguments[2], "rb");
    require(file != NULL, "cannot open the state");
    size_t bytes = fread(saved, 1, sizeof saved, file);
    fclose(file);
    tensorlift_context context = tensorlift_make_context(scratch, sizeof scratch);
    context.state = malloc(DIGITS_STATE_BYTES);
    check(digits_restore_state(context.state, saved, bytes));
    printf("restored: held-out accuracy %.1f%%\n", accuracy(context.state));

    for (int epoch = 1; epoch <= EPOCHS; epoch++) {
        float total = 0, loss;
        for (int first = 0; first + BATCH <= training.count; first += BATCH) {
            check(digits_train_run(&context, training.images[first], &training.labels[first], &loss));
            total += loss;
        }
        printf("epoch %d: loss %.4f, held-out accuracy %.1f%%\n", epoch, total / (training.count / BATCH),
               accuracy(context.state));
    }
    require(memcmp(saved, context.state, sizeof saved) != 0, "training changed nothing");
    require(accuracy(context.state) >= 97, "the net should stay above 97%");

    file = fopen(arguments[3], "wb");
    require(file && fwrite(context.state, DIGITS_STATE_BYTES, 1, file) == 1 && fclose(file) == 0,
            "cannot write the state");
    free(context.state);
    return 0;
}

/* Draws a cross, and asks the example model what it is. */
#include <stdio.h>

#include "shapes.h"

int main(void) {
    static char scratch[SHAPES_SCRATCH_BYTES(1)];
    static float image[SHAPES_IN_IMAGE_ELEMENTS], chances[3], embedding[16];
    for (int step = 3; step < 14; step++) image[8 * 16 + step] = image[step * 16 + 8] = 1;

    tensorlift_context context = tensorlift_make_context(scratch, sizeof scratch);
    tensorlift_status status = shapes_run(&context, image, chances, embedding);
    if (status != TENSORLIFT_OK) return fprintf(stderr, "%s\n", shapes_message(status)), 1;
    printf("ring %.2f, box %.2f, cross %.2f\n", chances[0], chances[1], chances[2]);
    return 0;
}

/* The model `@name@`, compiled by tensorlift for @triple@.
 * It needs no library, and these processor features:
 * @features@. */
#ifndef @name@_TENSORLIFT_H
#define @name@_TENSORLIFT_H

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
@includes@
#ifdef __cplusplus
extern "C" {
#endif

@common@
/* Entry points, names, types, shapes, features and metadata. */
const tensorlift_descriptor *@name@_describe(void);

/* Whether this processor can run the model. The first call makes this check by itself. */
tensorlift_status @name@_check_cpu(void);

/* The cause of a status of this model. The text lives as long as the model is loaded. */
const char *@name@_message(tensorlift_status status);

/* The size of one instance's state memory, which is aligned as by `malloc`. */
#define @NAME@_STATE_BYTES ((size_t)@state_bytes@)

/* Gives every variable its initial value. */
void @name@_init_state(void *state);

/* To save a state, copy its memory. This checks such a copy's format and takes it back. */
tensorlift_status @name@_restore_state(void *state, const void *saved, size_t bytes);
@body@
#ifdef __cplusplus
}
#endif

#endif

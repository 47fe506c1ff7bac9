//! Evaluates tensorlift graphs on ndarray.

//! Element types and host arrays of tensorlift.

//! The loop IR and target description of tensorlift.

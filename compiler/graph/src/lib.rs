//! The graph IR of tensorlift.

//! Loads and invokes models compiled by tensorlift.

//! Simplifies and fuses tensorlift graphs and plans their layouts and memory.

//! Simplifies and fuses tensorlift graphs and plans their layouts and memory.
#![forbid(unsafe_code)]

mod simplify;

pub use simplify::simplify;

mod plan;

pub use plan::{PlanError, plan};

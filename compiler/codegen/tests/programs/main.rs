//! Runs programs that are built by hand through the entry code, the linkers and the runtime.

mod c_hosts;
mod calls;
mod files;
mod foreign;
mod process;
mod states;
mod steps;
mod support;
mod threads;

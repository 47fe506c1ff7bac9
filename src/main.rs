//! The `tensorlift` command.
#![forbid(unsafe_code)]

/// The system's allocator slows down as a large graph fragments its heap.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    tensorlift::cli::main(std::env::args_os()).into()
}

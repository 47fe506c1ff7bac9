//! The `tensorlift` command.
#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    tensorlift::cli::main(std::env::args_os()).into()
}

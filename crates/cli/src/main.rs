//! The `pbackup` program.

fn main() -> std::process::ExitCode {
    pbackup::main()
}

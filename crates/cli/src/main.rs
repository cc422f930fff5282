//! The `pbackup` program.

use engine::internal::limits::Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

fn main() -> std::process::ExitCode {
    pbackup::main()
}

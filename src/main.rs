//! The `penstock` binary.

/// A request allocates many small buffers, and this is several times quicker at it than glibc.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    penstock::cli::main()
}

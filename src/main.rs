//! The `rankwise` command.

mod cli;

fn main() -> std::process::ExitCode {
    rankwise::text::isolate_grammars();
    cli::main().into()
}

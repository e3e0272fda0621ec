//! The command line: one file per subcommand, each of which parses, calls the library and prints.

mod bench;
mod chat;
mod doctor;
mod exit;
mod generate;
mod hosts;
mod job;
mod launch;
mod logging;
mod logs;
mod model;
mod ranks;
mod serve;
mod status;

use std::ffi::OsString;
use std::io::Write;

use clap::{CommandFactory, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use self::exit::Status;

/// Runs one language model across many processes, one per GPU.
#[derive(Parser)]
#[command(name = "rankwise", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// How much to log: off, error, warn, info, debug or trace [default: warn on the console, info in log files]
    #[arg(long, global = true, value_name = "LEVEL", env = logging::LEVEL_VARIABLE, display_order = 900)]
    log_level: Option<LevelFilter>,
}

#[derive(Subcommand)]
enum Command {
    Generate(Box<generate::Generate>),
    Chat(Box<chat::Chat>),
    Serve(Box<serve::Serve>),
    Launch(Box<launch::Launch>),
    Logs(logs::Logs),
    Status(status::ShowStatus),
    Doctor(Box<doctor::Doctor>),
    #[command(subcommand)]
    Bench(Box<bench::Bench>),
    /// Print a script that completes this command in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// Runs this process's command line, and reports its error if it has one.
pub fn main() -> Status {
    let mut args: Vec<_> = std::env::args_os().collect();
    // An agent is on every job's critical path, and needs neither the parser nor logging.
    if args.len() == 2 && args[1] == rankwise_launcher::AGENT_SUBCOMMAND {
        return rankwise_launcher::run_agent().map_or_else(|error| exit::report(&error.into()), |()| Status::SUCCESS);
    }
    if args.len() == 2 && args[1] == ranks::RANK_SUBCOMMAND {
        args.splice(1.., ranks::launchers_arguments());
    }
    let Cli { command, log_level } = parse(args).unwrap_or_else(|error| error.exit());
    logging::init(log_level);
    let result = match command {
        Command::Generate(generate) => generate.run(),
        Command::Chat(chat) => chat.run(),
        Command::Serve(serve) => serve.run(),
        Command::Bench(bench) => bench.run(),
        Command::Launch(launch) => launch.run(log_level),
        Command::Logs(logs) => logs.run(),
        Command::Status(status) => status.run(),
        Command::Doctor(doctor) => doctor.run(),
        Command::Completions { shell } => print_completions(shell),
    };
    result.unwrap_or_else(|error| exit::report(&error))
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<Status> {
    // The generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "rankwise", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(Status::SUCCESS)
}

/// Accepts mpirun's `-np` for `-n`. It is respelled only where clap trips over it, so a program's own `-np` is safe.
fn parse(mut args: Vec<OsString>) -> Result<Cli, clap::Error> {
    Cli::try_parse_from(&args).or_else(|error| {
        let np = args.iter_mut().take_while(|arg| *arg != "--").find(|arg| *arg == "-np").ok_or(error)?;
        *np = "-n".into();
        Cli::try_parse_from(args)
    })
}

//! The `lycosa` command.

mod demo;
mod run;

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::Command;
use tokio::signal::unix::{SignalKind, signal};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// As for a mistake on the command line: trying again will not help.
const BAD_CONFIGURATION: u8 = 2;

fn main() -> ExitCode {
    let arguments = Command::new("lycosa")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .subcommands([run::command(), demo::command()])
        .subcommand_required(true)
        .arg_required_else_help(true)
        .get_matches();
    let outcome = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Into::into)
        .and_then(|runtime| match arguments.subcommand() {
            Some(("run", arguments)) => runtime.block_on(run::run(arguments)),
            _ => runtime.block_on(demo::run()),
        });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    _ = writeln!(io::stderr(), "error: {error}");
    if error.is::<lycosa::ConfigError>() { BAD_CONFIGURATION.into() } else { ExitCode::FAILURE }
}

/// Catches SIGTERM and SIGINT from now on. The future gives the name of the first that comes.
fn catch_stop_signals() -> io::Result<impl Future<Output = &'static str>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => "SIGTERM",
            _ = interrupt.recv() => "SIGINT",
        }
    })
}

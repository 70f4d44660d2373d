//! The `lycosa` command.

mod bench;
mod demo;
mod diff;
mod export;
mod router;
mod run;
mod shards;
mod tail;

use std::error::Error;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use clap::Command;
use lycosa::Config;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// As for a mistake on the command line: trying again will not help.
const BAD_CONFIGURATION: u8 = 2;

/// For a command whose 1 means that it has looked and found something, as with diff(1).
const TROUBLE: u8 = 2;

fn main() -> ExitCode {
    let arguments = Command::new("lycosa")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .subcommands([
            run::command(),
            router::command(),
            shards::command(),
            demo::command(),
            export::command(),
            tail::command(),
            diff::command(),
            bench::command(),
        ])
        .subcommand_required(true)
        .arg_required_else_help(true)
        .get_matches();
    let outcome = match arguments.subcommand() {
        Some(("run", arguments)) => block_on(run::run(arguments, Config::default())),
        Some(("router", arguments)) => block_on(run::run(arguments, Config::for_router())),
        Some(("shards", arguments)) => {
            return block_on(shards::run(arguments)).unwrap_or_else(|error| fail(&*error, TROUBLE));
        }
        Some(("export", arguments)) => export::run(arguments),
        Some(("tail", arguments)) => block_on(tail::run(arguments)),
        Some(("diff", arguments)) => {
            return block_on(diff::run(arguments)).unwrap_or_else(|error| fail(&*error, TROUBLE));
        }
        Some(("bench", arguments)) => block_on(bench::run(arguments)),
        _ => block_on(demo::run()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            fail(&*error, if error.is::<lycosa::ConfigError>() { BAD_CONFIGURATION } else { 1 })
        }
    }
}

fn fail(error: &dyn Error, status: u8) -> ExitCode {
    _ = writeln!(io::stderr(), "error: {error}");
    status.into()
}

fn block_on<T>(command: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A blocking task may be waiting for a server that the command has given up on.
    runtime.shutdown_background();
    outcome
}

fn log_to_stderr(level: tracing::Level) {
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        // A log on a full disk, or in a closed pipe, must not take the node down with it.
        .log_internal_errors(false)
        .init();
}

/// The usual soft limit of 1024 descriptors is below the limit on connections.
fn raise_file_limit() {
    let files = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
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

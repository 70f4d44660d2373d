//! The `lycosa` command.

mod alter;
mod arguments;
mod bench;
mod check;
mod commands;
mod console;
mod control;
mod data;
mod demo;
mod describe;
mod diff;
mod export;
mod files;
mod import;
mod log;
mod lua;
mod pipe;
mod process;
mod repair;
mod router;
mod run;
mod schema;
mod shards;
mod status;
mod table;
mod tail;
mod terminal;

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::ArgMatches;
use lycosa::Config;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// This is the status of a mistake on the command line too: trying again will not help.
const BAD_CONFIGURATION: u8 = 2;
/// A command whose status 1 is an answer fails with this, as diff(1) and grep(1) do.
const TROUBLE: u8 = 2;

fn main() -> ExitCode {
    if lua::is_called_by_alias() {
        return lua::run(&lua::command().name(lua::ALIAS).get_matches());
    }
    let arguments = match commands::all().try_get_matches() {
        Ok(arguments) => arguments,
        Err(mistake) if without_passwords(&mistake) != mistake.to_string() => {
            _ = write!(io::stderr(), "{}", without_passwords(&mistake));
            return BAD_CONFIGURATION.into();
        }
        Err(help_or_mistake) => help_or_mistake.exit(),
    };
    let (name, arguments) = arguments.subcommand().expect("clap requires one");
    match name {
        "lua" => return lua::run(arguments),
        // They log as their options say, or not at all.
        "run" | "router" | "demo" | "bench" => {}
        "tail" => log::start(Level::INFO, Level::INFO, false),
        _ => log::start(Level::WARN, Level::INFO, false),
    }
    let answer = match name {
        "status" => block_on(status::run(arguments)),
        "shards" => block_on(shards::run(arguments)),
        "check" => block_on(check::run(arguments)),
        "diff" => block_on(diff::run(arguments)),
        "repair" => block_on(repair::run(arguments)),
        "get" => block_on(data::get(arguments)),
        "delete" => block_on(data::delete(arguments)),
        "console" => {
            return console::run(arguments)
                .map_or_else(|error| fail(&*error, 1), |()| ExitCode::SUCCESS);
        }
        "verify" => files::verify(arguments),
        _ => {
            return status_of(block_on(act(name, arguments)));
        }
    };
    answer.unwrap_or_else(|error| fail(&*error, TROUBLE))
}

fn status_of(outcome: Outcome) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    match error.downcast_ref().and_then(lycosa::NodeError::exit_status) {
        Some(asked) => (asked as u8).into(),
        None => {
            fail(&*error, if error.is::<lycosa::ConfigError>() { BAD_CONFIGURATION } else { 1 })
        }
    }
}

/// The commands that either succeed or fail.
async fn act(name: &str, arguments: &ArgMatches) -> Outcome {
    match name {
        "run" => run::run(arguments, Config::default()).await,
        "router" => run::run(arguments, Config::for_router()).await,
        "demo" => demo::run().await,
        "set" => control::set(arguments).await,
        "promote" => control::promote(arguments).await,
        "checkpoint" | "demote" | "resume" | "rejoin" | "acknowledge" => {
            control::call(name, arguments).await
        }
        "switchover" => control::switchover(arguments).await,
        "remove-member" => control::remove_member(arguments).await,
        "create-space" => schema::create_space(arguments).await,
        "create-index" => schema::create_index(arguments).await,
        "alter-space" | "rename-space" | "truncate" | "drop-space" | "drop-index" => {
            alter::run(name, arguments).await
        }
        "spaces" => describe::spaces(arguments).await,
        "describe" => describe::describe(arguments).await,
        "users" => describe::users(arguments).await,
        "grants" => describe::grants(arguments).await,
        "create-user" => schema::create_user(arguments).await,
        "drop-user" => schema::drop_user(arguments).await,
        "grant" => schema::grant(arguments).await,
        "revoke" => schema::revoke(arguments).await,
        "put" => data::put(arguments).await,
        "select" => data::select(arguments).await,
        "count" => data::count(arguments).await,
        "import" => import::run(arguments).await,
        "export" => export::run(arguments).await,
        "tail" => tail::run(arguments).await,
        "cat" => files::cat(arguments),
        "backup" => files::backup(arguments).await,
        "restore" => files::restore(arguments).await,
        "bench" => bench::run(arguments).await,
        "completions" => commands::completions(arguments),
        _ => unreachable!("clap knows no other"),
    }
}

fn fail(error: &dyn Error, status: u8) -> ExitCode {
    let message = without_passwords(error);
    match log::is_json() {
        true => tracing::error!("{message}"),
        false => _ = writeln!(io::stderr(), "error: {message}"),
    }
    status.into()
}

/// An address that stands where a path or a name belongs is quoted like one.
fn without_passwords(error: &dyn Error) -> String {
    std::env::args_os().fold(error.to_string(), |message, argument| {
        let argument = argument.to_string_lossy();
        let password = argument.rsplit_once('@').and_then(|(login, _)| login.split_once(':'));
        password
            .map_or(message.clone(), |(_, password)| message.replace(&format!(":{password}@"), "@"))
    })
}

fn block_on<T>(command: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A blocking task may be waiting for a server that the command has given up on.
    runtime.shutdown_background();
    outcome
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

//! `lycosa lua`: what the `tarantool` command does. The binary does the same under that name.

use std::io::{self, IsTerminal};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::ExitCode;

use clap::{Arg, ArgAction, ArgMatches, Command};
use lycosa::internal::interpreter::{self, Invocation, Step};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;

use crate::{
    BAD_CONFIGURATION, Outcome, block_on, catch_stop_signals, fail, log, raise_file_limit, run,
    status_of, terminal,
};

pub const ALIAS: &str = "tarantool";

pub fn command() -> Command {
    let step = |name, short, value| {
        Arg::new(name)
            .short(short)
            .value_name(value)
            .action(ArgAction::Append)
            .allow_hyphen_values(true)
    };
    let flag = |name, short| Arg::new(name).short(short).action(ArgAction::SetTrue);
    Command::new("lua")
        .about("Run a Lua script as the tarantool command does; its box.cfg starts the node")
        .disable_version_flag(true)
        .arg(step("execute", 'e', "CODE").help("Run this code first."))
        .arg(
            step("require", 'l', "MODULE")
                .help("Load this module first, into the global of its name."),
        )
        .arg(
            Arg::new("config")
                .short('c')
                .long("config")
                .value_name("FILE")
                .help("Run a node from Tarantool 3's YAML file, as 'lycosa run' does."),
        )
        .arg(
            Arg::new("name")
                .short('n')
                .long("name")
                .value_name("NAME")
                .help("Which of that file's instances this is."),
        )
        .arg(flag("interactive", 'i').help("Open a console afterwards."))
        .arg(
            flag("version", 'v')
                .long("version")
                .short_alias('V')
                .help("Print the release of Tarantool that lycosa behaves as."),
        )
        .arg(
            Arg::new("script")
                .value_names(["FILE", "ARGS"])
                .num_args(1..)
                .trailing_var_arg(true)
                .help("The script, or - for standard input, and what it finds in arg."),
        )
}

pub fn is_called_by_alias() -> bool {
    std::env::args_os()
        .next()
        .is_some_and(|program| Path::new(&program).file_name() == Some(ALIAS.as_ref()))
}

pub fn run(arguments: &ArgMatches) -> ExitCode {
    if arguments.get_flag("version") {
        println!("Tarantool {}-0-lycosa-{}", interpreter::VERSION, env!("CARGO_PKG_VERSION"));
        println!("Target: Linux-{}", std::env::consts::ARCH);
        return ExitCode::SUCCESS;
    }
    let given = |name, variable| {
        arguments.get_one::<String>(name).cloned().or(std::env::var(variable).ok())
    };
    let has_code = ["script", "execute"].into_iter().any(|name| arguments.contains_id(name));
    match (given("config", "TT_CONFIG"), given("name", run::NAME_VARIABLE)) {
        // A script that an instance starts inherits those variables.
        _ if has_code && !arguments.contains_id("config") && !arguments.contains_id("name") => {}
        (None, None) => {}
        (Some(config), Some(name)) if !has_code => {
            let arguments = run::command().get_matches_from([
                "run".into(),
                format!("--config={config}"),
                format!("--name={name}"),
            ]);
            return status_of(block_on(run::run(&arguments, lycosa::Config::default())));
        }
        _ => {
            return fail(
                &io::Error::other(
                    "--config and --name go together, and with no script; name that as app.file",
                ),
                BAD_CONFIGURATION,
            );
        }
    }
    log::start(Level::INFO, Level::INFO, false);
    raise_file_limit();
    interpret(arguments).map_or_else(|error| fail(&*error, 1), |status| (status as u8).into())
}

fn interpret(arguments: &ArgMatches) -> Outcome<i32> {
    let steps_of = |name, step: fn(String) -> Step| {
        let values = arguments.get_many::<String>(name).into_iter().flatten().cloned().map(step);
        arguments.indices_of(name).into_iter().flatten().zip(values)
    };
    let mut steps = Vec::from_iter(
        steps_of("execute", Step::Execute).chain(steps_of("require", Step::Require)),
    );
    steps.sort_by_key(|(position, _)| *position);
    let mut words = arguments.get_many::<String>("script").into_iter().flatten().cloned();
    let (script, is_asked) = (words.next(), arguments.get_flag("interactive"));
    let has_nothing = script.is_none() && !is_asked && !arguments.contains_id("execute");
    // A script starts another like itself by one path, which the subcommand cannot be a part of.
    let link = (!is_called_by_alias()).then(link_to_self).and_then(Result::ok);
    let program = match &link {
        Some(directory) => Some(directory.path().join(ALIAS).display().to_string()),
        None => std::env::args().next().map(found_on_path),
    };
    let invocation = Invocation {
        steps: steps.into_iter().map(|(_, step)| step).collect(),
        script: script.or((has_nothing && !io::stdin().is_terminal()).then(|| "-".into())),
        source: None,
        arguments: words.collect(),
        program,
        follows_file: false,
        is_interactive: is_asked || has_nothing && io::stdin().is_terminal(),
    };
    let _modes = terminal::SavedModes::now();
    interpreter::run(invocation, log::configure, terminal::open, || {
        // These stay caught, so that a file size limit fails one write, and a hangup reopens nothing and kills nothing.
        for caught in [SignalKind::from_raw(Signal::XFSZ.as_raw()), SignalKind::hangup()] {
            drop(signal(caught)?);
        }
        catch_stop_signals()
    })
}

fn link_to_self() -> io::Result<tempfile::TempDir> {
    let directory = tempfile::Builder::new().prefix("lycosa-").tempdir()?;
    symlink(std::env::current_exe()?, directory.path().join(ALIAS)).map(|()| directory)
}

/// Gives a path that still works after a change of directory, and that is still the link.
fn found_on_path(program: String) -> String {
    let directories =
        std::env::var_os("PATH").filter(|_| !program.contains('/')).unwrap_or_default();
    let found = std::env::split_paths(&directories)
        .map(|directory| directory.join(&program))
        .find(|path| path.is_file());
    found
        .and_then(|path| std::path::absolute(path).ok())
        .map_or(program, |path| path.display().to_string())
}

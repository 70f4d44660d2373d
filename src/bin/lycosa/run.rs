//! `lycosa run`: one node, in the foreground, until it is told to stop.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use lycosa::{Builder, Config, ConfigError, Node, OptionInfo};
use rustix::process::Signal;
use sd_notify::NotifyState;
use tokio::signal::unix::{self, SignalKind, signal};
use tracing::{error, info, warn};

use crate::{Outcome, catch_stop_signals, log, raise_file_limit};

const SOURCES: &str = "Every option can also be a LYCOSA_* variable (LYCOSA_WAL_MODE=write) or a top-level key in the \
configuration file (wal_mode = \"write\"). Flags win, then variables, then the file. SIGHUP reads the file again.

LYCOSA_ADMIN_PASSWORD, or --admin-password-file, sets the password of the user admin when the node founds a replica set.";

pub fn command() -> Command {
    with_options(Command::new("run"))
        .about("Run a node until SIGTERM or SIGINT")
        .after_help(SOURCES)
}

pub fn with_options(command: Command) -> Command {
    let config =
        Arg::new("config").long("config").value_name("FILE").help("A TOML file of options.");
    command
        .args_override_self(true)
        .arg(config.value_parser(value_parser!(PathBuf)))
        .args(Config::OPTIONS.iter().map(flag))
}

fn flag(option: &OptionInfo) -> Arg {
    let default = if option.default.is_empty() {
        String::new()
    } else {
        format!(" [default: {}]", option.default)
    };
    let flag = Arg::new(option.name)
        .long(option.name.replace('_', "-"))
        .help(format!("{}{default}", option.help));
    if option.is_flag {
        flag.value_name("true|false").num_args(0..=1).default_missing_value("true")
    } else if option.is_list {
        flag.value_name(if option.name.ends_with("spaces") { "NAME" } else { "ADDRESS" })
            .num_args(1..)
            .action(ArgAction::Append)
    } else {
        flag.value_name("VALUE").allow_negative_numbers(true)
    }
}

/// Also returns warnings, for a log that may not have been started yet.
fn configure(
    arguments: &ArgMatches,
    mut config: Config,
) -> Result<(Config, Vec<String>), ConfigError> {
    if let Some(path) = arguments.get_one::<PathBuf>("config") {
        config.read_file(path)?;
    }
    let file = config.clone();
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let ignored = config
        .read_variables(std::env::vars_os().map(|(name, value)| (text(name), text(value))))?;
    for option in Config::OPTIONS {
        match arguments.get_many::<String>(option.name) {
            Some(values) if option.is_list => config.set_list(option.name, values)?,
            values => {
                values.into_iter().flatten().try_for_each(|value| config.set(option.name, value))?
            }
        }
    }
    config.check()?;
    let ignored = ignored.iter().map(|name| {
        format!("the variable {} is not an option, and is ignored", name.escape_debug())
    });
    let overridden = config.overrides_of(&file).into_iter();
    let overridden = overridden.map(|name| {
        format!("{name} in the file has no effect, since a flag or a variable sets it")
    });
    Ok((config, ignored.chain(overridden).collect()))
}

pub async fn run(arguments: &ArgMatches, defaults: Config) -> Outcome {
    let (config, warnings) = configure(arguments, defaults.clone())?;
    log::start(config.log_level(), config.log_level(), config.logs_json());
    warnings.iter().for_each(|warning| warn!("{warning}"));

    let stop_signal = catch_stop_signals()?;
    // Caught, so that a file size limit fails one write instead of killing the process.
    let _file_size = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
    raise_file_limit();

    let hangups = signal(SignalKind::hangup())?;

    let node = Builder::from(config.clone()).without_views().start()?;
    let run = async {
        // systemd is not always there to hear it.
        _ = node.loaded().await.map(|()| sd_notify::notify(&[NotifyState::Ready]));
        node.failure().await
    };
    tokio::select! {
        name = stop_signal => info!("got {name}; shutting down"),
        _ = run => {}
        () = reload_at(hangups, &node, config, || configure(arguments, defaults.clone())) => {}
    }
    _ = sd_notify::notify(&[NotifyState::Stopping]);
    Ok(node.shutdown()?)
}

async fn reload_at(
    mut hangups: unix::Signal,
    node: &Node,
    mut current: Config,
    read: impl Fn() -> Result<(Config, Vec<String>), ConfigError>,
) {
    while hangups.recv().await.is_some() {
        let reload = async {
            let (new, warnings) = read()?;
            warnings.iter().for_each(|warning| warn!("{warning}"));
            node.handle().reload(current.clone(), new.clone()).await?;
            Outcome::Ok(new)
        };
        match reload.await {
            Ok(new) => {
                current = new;
                info!("got SIGHUP; the configuration is reloaded");
            }
            Err(mistake) => error!("got SIGHUP, and changed nothing: {mistake}"),
        }
    }
}

//! `lycosa run`: one node, in the foreground, until it is told to stop.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use lycosa::internal::{Process, Reloaded};
use lycosa::{Builder, Config, ConfigError, Node, OptionInfo};
use rustix::process::Signal;
use sd_notify::NotifyState;
use tokio::signal::unix::{self, SignalKind, signal};
use tokio::sync::mpsc;
use tracing::{error, info, warn};

use crate::{Outcome, catch_stop_signals, log, process, raise_file_limit};

pub const NAME_VARIABLE: &str = "TT_INSTANCE_NAME";

const SOURCES: &str = "Every option can also be a LYCOSA_* variable (LYCOSA_WAL_MODE=write) or a top-level key in the \
configuration file (wal_mode = \"write\"). Flags win, then variables, then the file. SIGHUP reads the file again.

LYCOSA_ADMIN_PASSWORD, or --admin-password-file, sets the password of the user admin when the node founds a replica set.";

pub fn command() -> Command {
    with_options(Command::new("run"))
        .about("Run a node until SIGTERM or SIGINT")
        .after_help(SOURCES)
}

pub fn with_options(command: Command) -> Command {
    let config = Arg::new("config")
        .long("config")
        .value_name("FILE")
        .help("A TOML file of options, or Tarantool 3's YAML file.");
    let name = Arg::new("name")
        .long("name")
        .value_name("NAME")
        .requires("config")
        .help("Which of the YAML file's instances this is.");
    command
        .args_override_self(true)
        .args([config.value_parser(value_parser!(PathBuf)), name])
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

/// The sources of a node's options, which can be read again.
struct Sources<'a> {
    arguments: &'a ArgMatches,
    defaults: Config,
    /// The process was started here.
    directory: PathBuf,
}

struct Reading {
    config: Config,
    /// The log may not have been started yet.
    warnings: Vec<String>,
    process: Option<Process>,
}

impl Sources<'_> {
    fn read(&self) -> Result<Reading, ConfigError> {
        let (mut config, arguments) = (self.defaults.clone(), self.arguments);
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let variables =
            BTreeMap::from_iter(std::env::vars_os().map(|(name, value)| (text(name), text(value))));
        let name = arguments.get_one::<String>("name");
        let is_yaml = |path: &Path| {
            name.is_some()
                || path.extension().is_some_and(|it| {
                    it.eq_ignore_ascii_case("yaml") || it.eq_ignore_ascii_case("yml")
                })
        };
        let mut process = match arguments.get_one::<PathBuf>("config") {
            Some(path) if is_yaml(path) => {
                let name = name.or(variables.get(NAME_VARIABLE)).map(String::as_str);
                Some(config.read_cluster_file(
                    (&self.directory.join(path), &self.directory),
                    name,
                    variables.clone(),
                )?)
            }
            path => path.map_or(Ok(()), |path| config.read_file(path)).map(|()| None)?,
        };
        let mut warnings =
            process.as_mut().map(|it| std::mem::take(&mut it.warnings)).unwrap_or_default();
        warnings.extend(override_file(arguments, variables, &mut config)?);
        Ok(Reading { config, warnings, process })
    }
}

/// Sets what the variables and the flags give. Returns warnings.
fn override_file(
    arguments: &ArgMatches,
    variables: BTreeMap<String, String>,
    config: &mut Config,
) -> Result<Vec<String>, ConfigError> {
    let file = config.clone();
    let ignored = config.read_variables(variables)?;
    for option in Config::OPTIONS {
        match arguments.get_many::<String>(option.name) {
            Some(values) if option.is_list => config.set_list(option.name, values)?,
            values => {
                values.into_iter().flatten().try_for_each(|value| config.set(option.name, value))?
            }
        }
    }
    let ignored = ignored.iter().map(|name| {
        format!("the variable {} is not an option, and is ignored", name.escape_debug())
    });
    let overridden = config.overrides_of(&file).into_iter();
    let overridden = overridden.map(|name| {
        format!("{name} in the file has no effect, since a flag or a variable sets it")
    });
    Ok(ignored.chain(overridden).collect())
}

pub async fn run(arguments: &ArgMatches, defaults: Config) -> Outcome {
    let sources =
        Sources { arguments, defaults, directory: std::env::current_dir().unwrap_or_default() };
    let Reading { config, warnings, process } = sources.read()?;
    process.as_ref().map(process::enter).transpose()?;
    config.check()?;
    log::start(config.log_level(), config.log_level(), config.logs_json());
    process.as_ref().map(process::open_log).transpose()?;
    warnings.iter().for_each(|warning| warn!("{warning}"));

    let stop_signal = catch_stop_signals()?;
    // Caught, so that a file size limit fails one write instead of killing the process.
    let _file_size = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
    raise_file_limit();

    let hangups = signal(SignalKind::hangup())?;

    let (request, requests) = mpsc::unbounded_channel();
    let node = Builder::from(config.clone())
        .without_views()
        .on_reload(move |done| _ = request.send(done))
        .start()?;
    // Only now is it certain that no other process has this instance.
    let _pid_file = process.as_ref().map(process::PidFile::write).transpose()?;
    let run = async {
        // systemd is not always there to hear it.
        _ = node.loaded().await.map(|()| sd_notify::notify(&[NotifyState::Ready]));
        node.failure().await
    };
    tokio::select! {
        name = stop_signal => info!("got {name}; shutting down"),
        _ = run => {}
        () = reload_at((hangups, requests), &node, config, &sources) => {}
    }
    _ = sd_notify::notify(&[NotifyState::Stopping]);
    Ok(node.shutdown()?)
}

async fn reload_at(
    (mut hangups, mut requests): (unix::Signal, mpsc::UnboundedReceiver<Reloaded>),
    node: &Node,
    mut current: Config,
    sources: &Sources<'_>,
) {
    loop {
        let (cause, done) = tokio::select! {
            Some(()) = hangups.recv() => ("got SIGHUP", None),
            Some(done) = requests.recv() => ("got config:reload()", Some(done)),
            else => return,
        };
        let reload = async {
            let Reading { config, warnings, process } = sources.read()?;
            config.check()?;
            // This also follows a rotation of the log.
            process.as_ref().map(process::open_log).transpose()?;
            warnings.iter().for_each(|warning| warn!("{warning}"));
            node.handle().reload(current.clone(), config.clone()).await?;
            Outcome::Ok(config)
        };
        let outcome = reload.await.map(|new| current = new).map_err(|mistake| mistake.to_string());
        match &outcome {
            Ok(()) => info!("{cause}; the configuration is reloaded"),
            Err(mistake) => error!("{cause}, and changed nothing: {mistake}"),
        }
        done.into_iter().zip([outcome]).for_each(|(done, outcome)| done(outcome));
    }
}

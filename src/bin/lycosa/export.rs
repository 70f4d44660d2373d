//! `lycosa export`: the user spaces of a data directory, as JSON lines.

use std::io::{self, BufWriter};
use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use lycosa::internal::{ExportError, export};

use crate::Outcome;
use crate::arguments::{Given, flag, option};

pub fn command() -> Command {
    Command::new("export")
        .about("Print the user spaces of a data directory as JSON lines, without changing it")
        .arg(
            Arg::new("directory")
                .value_name("DIR")
                .required(true)
                .value_parser(value_parser!(PathBuf))
                .help("A data directory of lycosa or Tarantool"),
        )
        .arg(option("space", "NAME", "Only this space; may be repeated").action(ArgAction::Append))
        .arg(flag("raw", "Print each tuple's MessagePack bytes in hex instead of its values"))
        .arg(flag("force-recovery", "Go past damaged or missing xlogs, and print what is readable"))
}

pub fn run(arguments: &ArgMatches) -> Outcome {
    let directory = arguments.get_one::<PathBuf>("directory").expect("clap requires it");
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    match export(
        directory,
        &arguments.all("space"),
        arguments.get_flag("raw"),
        arguments.get_flag("force-recovery"),
        &mut out,
    ) {
        // The reader has gone, as in `lycosa export DIR | head`.
        Err(ExportError::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome?),
    }
}

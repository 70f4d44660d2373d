//! `lycosa export`: the user spaces of a data directory, a node or a cluster, as JSON lines or CSV.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use lycosa::internal::ExportError;
use lycosa::internal::admin::{Export, OutputFormat, Target, sets_in};

use crate::Outcome;
use crate::arguments::{Given, flag, option, output_format};

pub fn command() -> Command {
    Command::new("export")
        .about("Print the spaces of a directory, a node or a cluster as JSON lines or CSV")
        .arg(
            Arg::new("source")
                .value_name("DIR|NODE")
                .required(true)
                .value_parser(value_parser!(PathBuf))
                .help("A data directory of lycosa or Tarantool, which is not changed, or the user:password@host:port of a node or a router"),
        )
        .arg(option("space", "NAME", "Only this space; may be repeated").action(ArgAction::Append))
        .arg(output_format())
        .arg(flag("raw", "Print each tuple's MessagePack bytes in hex instead of its values").conflicts_with("format"))
        .arg(flag("force-recovery", "Go past damaged or missing xlogs, and print what is readable"))
}

pub async fn run(arguments: &ArgMatches) -> Outcome {
    let source = arguments.one::<PathBuf>("source");
    let format =
        if arguments.get_flag("raw") { OutputFormat::Raw } else { *arguments.one("format") };
    let export = Export { spaces: arguments.all("space"), format };
    if sets_in(source)?.is_some() {
        return Err("that is a cluster's backup; export each replica set's directory in it".into());
    }
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let is_address = |text: &&str| {
        !source.exists() && (text.contains([':', '@']) || text.parse::<u16>().is_ok())
    };
    let exported = match source.to_str().filter(is_address) {
        Some(address) => export.of_node(&Target::parse(address)?, &mut out).await,
        None => export
            .of_directory(source, arguments.get_flag("force-recovery"), &mut out)
            .map_err(Into::into),
    };
    let exported = exported.and_then(|()| Ok(out.flush().map_err(ExportError::Output)?));
    match exported.as_ref().err().and_then(|error| error.downcast_ref()) {
        // The reader has gone, as in `lycosa export DIR | head`.
        Some(ExportError::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        _ => exported,
    }
}

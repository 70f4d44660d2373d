//! The arguments that several commands have.

use std::convert::Infallible;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, value_parser};
use lycosa::internal::admin::{CONTROL_SOCKET, OutputFormat, Session, Target};

use crate::Outcome;

const NODE: &str = "NODE";

pub fn node() -> Arg {
    required(
        NODE,
        "The node, as user:password@host:port or user@host:port?password_file=FILE, or its data directory",
    )
}

/// This is the argument of a command that hands its addresses to the library. A data directory becomes its control
/// socket.
pub fn address(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).help(help).value_parser(|text: &str| {
        Ok::<_, Infallible>(match Path::new(text).is_dir() {
            true => format!("unix/:{}", Path::new(text).join(CONTROL_SOCKET).display()),
            false => text.to_owned(),
        })
    })
}

pub fn required(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).required(true).help(help)
}

pub fn flag(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).action(ArgAction::SetTrue).help(help)
}

pub fn option(name: &'static str, value: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).value_name(value).help(help)
}

pub fn json() -> Arg {
    flag("json", "Print one JSON object instead")
}

pub fn space() -> Arg {
    required("SPACE", "The space's name")
}

/// Parses one of these names into its value. A shell can complete them.
pub fn choice<T: Copy + Send + Sync + 'static, const N: usize>(
    choices: [(&'static str, T); N],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.map(|(name, _)| name)).map(move |given| {
        choices
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(&given))
            .expect("clap has checked it")
            .1
    })
}

pub fn output_format() -> Arg {
    use OutputFormat::{Csv, Objects, Tuples};
    option("format", "FORMAT", "JSON lines of arrays or of objects, or a table with a header")
        .default_value("tuples")
        .value_parser(choice([("tuples", Tuples), ("objects", Objects), ("csv", Csv)]))
}

pub fn out() -> Arg {
    option("out", "DIR", "A new or empty directory")
        .required(true)
        .value_parser(value_parser!(PathBuf))
}

pub trait Given {
    /// For an argument that is required, or has a default.
    fn one<T: Clone + Send + Sync + 'static>(&self, name: &str) -> &T;

    fn all<T: Clone + Send + Sync + 'static>(&self, name: &str) -> Vec<T>;

    fn text(&self, name: &str) -> &str {
        self.one::<String>(name)
    }

    /// clap must not parse this, since its error would quote the password.
    fn target(&self) -> lycosa::Result<Target> {
        Target::parse(self.text(NODE))
    }

    async fn session(&self) -> lycosa::Result<Session> {
        self.target()?.open().await
    }
}

impl Given for ArgMatches {
    fn one<T: Clone + Send + Sync + 'static>(&self, name: &str) -> &T {
        self.get_one(name).expect("clap requires it")
    }

    fn all<T: Clone + Send + Sync + 'static>(&self, name: &str) -> Vec<T> {
        self.get_many(name).into_iter().flatten().cloned().collect()
    }
}

/// Notes go to standard error, so that a script gets only the result.
pub fn note(notes: impl IntoIterator<Item = impl std::fmt::Display>) -> Outcome {
    Ok(notes.into_iter().try_for_each(|note| writeln!(io::stderr(), "note: {note}"))?)
}

/// A reader that has gone, as in `lycosa ... | head`, is no error.
pub fn print(lines: impl IntoIterator<Item = impl std::fmt::Display>) -> Outcome {
    let mut out = io::BufWriter::new(io::stdout().lock());
    match lines.into_iter().try_for_each(|line| writeln!(out, "{line}")).and_then(|()| out.flush())
    {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

//! The arguments that several commands have.

use std::convert::Infallible;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, ArgMatches, value_parser};
use lycosa::internal::admin::{CONTROL_SOCKET, Session, Target};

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

/// A reader that has gone, as in `lycosa ... | head`, is no error.
pub fn print(lines: impl IntoIterator<Item = impl std::fmt::Display>) -> Outcome {
    let mut out = io::BufWriter::new(io::stdout().lock());
    match lines.into_iter().try_for_each(|line| writeln!(out, "{line}")).and_then(|()| out.flush())
    {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

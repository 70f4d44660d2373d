//! `lycosa diff`: the keys under which two live nodes differ.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Arg, ArgAction, ArgMatches, Command};
use lycosa::internal::admin::show;
use lycosa::internal::{Comparison, Difference, SpacePair};
use serde_json::Value;

use crate::Outcome;
use crate::arguments::{Given, address, flag, option};

const NOTES: &str = "Each user needs the role 'replication'. The two are compared at one position, so they may be under load. \
A lycosa node sends only fingerprints and the rows that differ. A Tarantool's data is copied into this command's memory. \
Local and temporary spaces are left out.

The exit status is 0 if they are the same, 1 if they differ, and 2 if they could not be compared.

Example:
  lycosa diff replicator:secret@db1:3301 replicator:secret@db2:3301";

pub fn command() -> Command {
    let node = |name| {
        address(
            name,
            "A lycosa or Tarantool node, as user:password@host:port, or its data directory",
        )
        .required(true)
    };
    Command::new("diff")
        .about("Compare two live nodes, and list the keys that differ")
        .after_help(NOTES)
        .args([
            node("A"),
            node("B"),
            space_option("Compare only this space; may be repeated"),
            wait_option(),
            flag("json", "Print each difference as a JSON line, and the summary to stderr"),
        ])
}

pub fn space_option(help: &'static str) -> Arg {
    option("space", "NAME", help).action(ArgAction::Append)
}

pub fn wait_option() -> Arg {
    let seconds = |text: &str| {
        let seconds = text.parse().ok().filter(|seconds| *seconds <= 86_400.0);
        seconds
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
            .ok_or("it must be from 0 to 86400 seconds")
    };
    let help = "How long to wait for a node that lacks rows of the other and is getting none";
    option("wait", "SECONDS", help).default_value("5").value_parser(seconds)
}

/// Gives the key and the two tuples as text.
pub fn shown(
    space: &SpacePair,
    Difference { key, tuples, .. }: &Difference,
) -> (String, [Option<String>; 2]) {
    let text = |tuple: &[u8]| if space.is_secret() { r#""hidden""#.into() } else { show(tuple) };
    (show(key.bytes()), tuples.each_ref().map(|tuple| tuple.as_ref().map(|it| text(it.bytes()))))
}

pub async fn run(arguments: &ArgMatches) -> Outcome<ExitCode> {
    let mut comparison =
        Comparison::take(["A", "B"].map(|name| arguments.text(name)), *arguments.one("wait"))
            .await?;
    let spaces = comparison.spaces(&arguments.all("space"))?;
    let is_closed = |it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe;
    match print(&mut comparison, &spaces, arguments.get_flag("json")).await {
        Ok(true) => Ok(ExitCode::SUCCESS),
        Err(error) if !error.downcast_ref().is_some_and(is_closed) => Err(error),
        _ => Ok(ExitCode::FAILURE),
    }
}

/// Returns whether they are the same.
async fn print(comparison: &mut Comparison, spaces: &[SpacePair], is_json: bool) -> Outcome<bool> {
    let (mut out, mut keys, mut differing) = (BufWriter::new(io::stdout()), 0, 0);
    for space in spaces {
        print_presence(space, is_json, &mut out)?;
        let (mut search, before) = (space.differences(), keys);
        while let Some(differences) = comparison.next(&mut search).await? {
            keys += differences.len();
            differences.iter().try_for_each(|it| print_difference(space, it, is_json, &mut out))?;
        }
        differing += usize::from(keys > before || space.presence() != [true; 2]);
    }
    let place = match comparison.positions() {
        _ if !comparison.is_one_replicaset() => "in two replica sets".into(),
        [a, b] if a == b => format!("at position {a}"),
        [a, b] => format!(
            "with A at position {a} and B at {b}, since replication did not bring them level"
        ),
    };
    let summary = match differing {
        0 => format!("no differences in {} spaces, {place}", spaces.len()),
        _ if keys == 1 => {
            format!("1 key differs in {differing} of {} spaces, {place}", spaces.len())
        }
        _ => format!("{keys} keys differ in {differing} of {} spaces, {place}", spaces.len()),
    };
    if is_json { writeln!(io::stderr(), "{summary}") } else { writeln!(out, "{summary}") }?;
    Ok(out.flush().map(|()| differing == 0)?)
}

fn side(is_a: bool) -> &'static str {
    if is_a { "A" } else { "B" }
}

fn print_presence(space: &SpacePair, is_json: bool, out: &mut impl Write) -> io::Result<()> {
    let (name, id) = (Value::from(space.name()), space.id());
    match space.presence() {
        [true, true] => Ok(()),
        [is_a, _] if is_json => {
            writeln!(out, r#"{{"space": {name}, "space_id": {id}, "only_on": "{}"}}"#, side(is_a))
        }
        [is_a, _] => writeln!(out, "space {name} is only on {}", side(is_a)),
    }
}

fn print_difference(
    space: &SpacePair,
    difference: &Difference,
    is_json: bool,
    out: &mut impl Write,
) -> io::Result<()> {
    let (name, id, (key, tuples)) =
        (Value::from(space.name()), space.id(), shown(space, difference));
    match tuples {
        _ if is_json => {
            let [a, b] = tuples.map(|tuple| tuple.unwrap_or("null".into()));
            writeln!(
                out,
                r#"{{"space": {name}, "space_id": {id}, "key": {key}, "a": {a}, "b": {b}}}"#
            )
        }
        [Some(a), Some(b)] => writeln!(out, "space {name} key {key}: A has {a}, B has {b}"),
        [a, b] => {
            let holder = side(a.is_some());
            writeln!(
                out,
                "space {name} key {key}: only {holder} has {}",
                a.or(b).unwrap_or_default()
            )
        }
    }
}

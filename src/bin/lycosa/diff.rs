//! `lycosa diff`: the keys under which two live nodes differ.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::{ArgAction, ArgMatches, Command};
use lycosa::internal::{Comparison, Difference, SpacePair};
use serde_json::Value;

use crate::Outcome;
use crate::arguments::{Given, address, flag, option};

const NOTES: &str = "Both nodes are read as by an anonymous replica, so each user needs the role 'replication', and this \
command holds both data sets in memory. The two are compared at one position, so they may be under load. Local and \
temporary spaces are left out.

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
    let seconds = |text: &str| {
        let seconds = text.parse().ok().filter(|seconds| *seconds <= 86_400.0);
        seconds
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
            .ok_or("it must be from 0 to 86400 seconds")
    };
    Command::new("diff")
        .about("Compare two live nodes, and list the keys that differ")
        .after_help(NOTES)
        .args([
            node("A"),
            node("B"),
            option("space", "NAME", "Compare only this space; may be repeated")
                .action(ArgAction::Append),
            option(
                "wait",
                "SECONDS",
                "How long to wait for a node that lacks rows of the other and is getting none",
            )
            .default_value("5")
            .value_parser(seconds),
            flag("json", "Print each difference as a JSON line, and the summary to stderr"),
        ])
}

pub async fn run(arguments: &ArgMatches) -> Outcome<ExitCode> {
    let comparison =
        Comparison::take(["A", "B"].map(|name| arguments.text(name)), *arguments.one("wait"))
            .await?;
    let names: Vec<&String> = arguments.get_many("space").into_iter().flatten().collect();
    let is_asked =
        |space: &SpacePair| names.is_empty() || names.iter().any(|name| *name == space.name());
    let spaces: Vec<_> = comparison.spaces().filter(is_asked).collect();
    if let Some(name) = names.iter().find(|name| spaces.iter().all(|space| space.name() != **name))
    {
        return Err(format!("neither node has a replicated space {name:?}").into());
    }
    match print(&comparison, &spaces, arguments.get_flag("json")) {
        Ok(true) => Ok(ExitCode::SUCCESS),
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::FAILURE),
    }
}

/// Returns whether they are the same.
fn print(comparison: &Comparison, spaces: &[SpacePair], is_json: bool) -> io::Result<bool> {
    let (mut out, mut keys, mut differing) = (BufWriter::new(io::stdout().lock()), 0, 0);
    for space in spaces {
        let count = print_space(space, is_json, &mut out)?;
        keys += count;
        differing += usize::from(count > 0 || space.presence() != [true; 2]);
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
    out.flush().map(|()| differing == 0)
}

/// Returns how many keys differ.
fn print_space(space: &SpacePair, is_json: bool, out: &mut impl Write) -> io::Result<u64> {
    let (name, id, mut count) = (Value::from(space.name()), space.id(), 0);
    let side = |is_a| if is_a { "A" } else { "B" };
    match space.presence() {
        [true, true] => {}
        [is_a, _] if is_json => {
            writeln!(out, r#"{{"space": {name}, "space_id": {id}, "only_on": "{}"}}"#, side(is_a))?
        }
        [is_a, _] => writeln!(out, "space {name} is only on {}", side(is_a))?,
    }
    for Difference { key, tuples } in space.differences() {
        count += 1;
        let shown = tuples.map(|tuple| {
            tuple.map(
                |tuple| if space.is_secret() { r#""hidden""#.into() } else { tuple.to_string() },
            )
        });
        match shown {
            _ if is_json => {
                let [a, b] = shown.map(|tuple| tuple.unwrap_or("null".into()));
                writeln!(
                    out,
                    r#"{{"space": {name}, "space_id": {id}, "key": {key}, "a": {a}, "b": {b}}}"#
                )
            }
            [Some(a), Some(b)] => writeln!(out, "space {name} key {key}: A has {a}, B has {b}"),
            [a, b] => writeln!(
                out,
                "space {name} key {key}: only {} has {}",
                side(a.is_some()),
                a.or(b).unwrap_or_default()
            ),
        }?;
    }
    Ok(count)
}

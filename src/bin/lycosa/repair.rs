//! `lycosa repair`: making one node's rows equal to another's.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{ArgMatches, Command};
use lycosa::internal::admin::{Repair, RepairReport, Target};
use serde_json::Value;

use crate::arguments::{Given, flag, option, print, required};
use crate::{Outcome, diff};

const NOTES: &str = "Both nodes go on serving. A row that is written meanwhile is compared again, and never overwritten. \
The rows that the target loses go into its conflict journal. Each user needs all rights. If the link between the two has \
diverged, the target's side of the fork is given up, and the link works again.

The exit status is 0 if the two are the same in the end, 1 if some rows still differ, and 2 for trouble.

Example:
  lycosa repair --dry-run admin:secret@db1:3301 admin:secret@db2:3301";

pub fn command() -> Command {
    Command::new("repair")
        .about("Make the rows of one live node equal to those of another")
        .after_help(NOTES)
        .args([
            required(
                "SOURCE",
                "The node whose rows are right, as user:password@host:port or its data directory",
            ),
            required("TARGET", "The node whose rows are changed. Either may be a Tarantool"),
            flag("dry-run", "Only list what would be changed"),
            diff::space_option("Repair only this space; may be repeated"),
            diff::wait_option(),
            option("journal", "FILE", "Where to keep the rows that a Tarantool loses")
                .default_value("repair.jsonl"),
        ])
}

pub async fn run(arguments: &ArgMatches) -> Outcome<ExitCode> {
    let is_dry_run = arguments.get_flag("dry-run");
    let repair = Repair {
        source: Target::parse(arguments.text("SOURCE"))?,
        target: Target::parse(arguments.text("TARGET"))?,
        spaces: arguments.all("space"),
        wait: *arguments.one("wait"),
        is_dry_run,
        journal: arguments.text("journal").into(),
    };
    let mut out = io::BufWriter::new(io::stdout());
    let report = repair.run(|space, difference| {
        let (name, (key, [new, old])) = (Value::from(space.name()), diff::shown(space, difference));
        let [new, old] = [new, old].map(|tuple| tuple.unwrap_or("no row".into()));
        // A reader that has gone must not stop a repair halfway.
        _ = writeln!(out, "space {name} key {key}: {old} -> {new}");
    });
    let report = report.await;
    _ = out.flush();
    let RepairReport { changed, remaining, was_diverged, journal } = report?;
    let rows = |count| if count == 1 { "1 row".into() } else { format!("{count} rows") };
    let summary = match journal {
        _ if changed == 0 && remaining.is_none() => "no rows differ".into(),
        _ if is_dry_run => format!("{} would be changed", rows(changed)),
        Some(journal) => format!("{} changed; {journal} has the old ones", rows(changed)),
        None => format!("{} changed", rows(changed)),
    };
    let divergence = match is_dry_run {
        true => "the link has diverged, and a repair would end that",
        false => "the divergence has ended",
    };
    let problem = remaining
        .as_ref()
        .map(|(count, reason)| format!("{count} could not be repaired: {reason}"));
    print([summary].into_iter().chain(was_diverged.then(|| divergence.into())).chain(problem))?;
    Ok(u8::from(remaining.is_some() || is_dry_run && changed > 0).into())
}

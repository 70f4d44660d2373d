//! `lycosa status`: a replica set in one table, and then its problems.

use std::process::ExitCode;
use std::time::UNIX_EPOCH;

use clap::{ArgMatches, Command};
use indicatif::HumanBytes;
use itertools::Itertools;
use lycosa::internal::admin::{LinkStatus, MemberStatus, ReplicasetStatus, Target};

use crate::arguments::{Given, json, node, print};
use crate::{Outcome, table};

const NOTES: &str = "It also asks whomever these nodes follow, with the same login. A member that it has not asked is shown \
by what it has reported to its peers, or else as they see it. The nodes may be Tarantool's.

The exit status is 0 if it finds no problem, 1 if it does, and 2 if no node answers.";

/// The age of an older report is told, as on the status page.
const STALE_SECONDS: f64 = 3.0;

pub fn command() -> Command {
    Command::new("status")
        .about("Show a replica set's members and links, and each problem with its remedy")
        .after_help(NOTES)
        .args([node().num_args(1..), json()])
}

pub async fn run(arguments: &ArgMatches) -> Outcome<ExitCode> {
    let targets =
        arguments.all::<String>("NODE").iter().map(|node| Target::parse(node)).try_collect()?;
    let status = ReplicasetStatus::of(targets).await?;
    if arguments.get_flag("json") {
        print([serde_json::to_string(&status)?])?;
    } else {
        let head = [
            "ID",
            "NAME",
            "ADDRESS",
            "ROLE",
            "VCLOCK",
            "LAG ROWS",
            "LAG SECONDS",
            "FOLLOWS",
            "WAL KEPT",
            "LAST AGREED",
        ];
        let decision = status.problems.is_empty().then(|| "No problems.".to_owned());
        let notes = status.notes.iter().cloned().chain(status.members.iter().filter_map(staleness));
        let notes = notes.map(|note| format!("note: {note}"));
        let problems = status.problems.iter().map(|problem| format!("problem: {problem}"));
        let lines =
            table::lines(head, status.members.iter().chain(&status.anonymous).map(row), |column| {
                matches!(column, 0 | 5 | 6)
            });
        print(
            lines.into_iter().chain([String::new()]).chain(notes).chain(decision).chain(problems),
        )?;
    }
    Ok(u8::from(!status.problems.is_empty()).into())
}

fn row(member: &MemberStatus) -> [String; 10] {
    let known = |value: Option<String>| value.unwrap_or("?".into());
    let or_dash = |text: String| if text.is_empty() { "-".into() } else { text };
    let held = member
        .wal_held_bytes
        .filter(|bytes| *bytes > 0)
        .map(|bytes| format!(", {} for replicas", HumanBytes(bytes)));
    [
        member.id.to_string(),
        or_dash(member.name.clone().unwrap_or_default()),
        known(member.address.clone()),
        known(member.role.as_ref().map(ToString::to_string)),
        known(
            member.vclock.as_ref().map(|vclock| {
                or_dash(vclock.iter().map(|(id, lsn)| format!("{id}:{lsn}")).join(","))
            }),
        ),
        known(member.lag_rows.map(|rows| rows.to_string())),
        known(member.lag_seconds.map(|seconds| format!("{seconds:.3}"))),
        or_dash(
            member.upstreams.iter().map(|link| format!("{} {}", link.from, link.status)).join(", "),
        ),
        known(member.wal_rows.map(|rows| {
            format!("{rows} row{}{}", if rows == 1 { "" } else { "s" }, held.unwrap_or_default())
        })),
        or_dash(member.upstreams.iter().filter_map(agreement).join(", ")),
    ]
}

fn staleness(member: &MemberStatus) -> Option<String> {
    let age = member.report_age_seconds.filter(|age| *age > STALE_SECONDS)?;
    Some(format!("member {} is shown as it was {age:.0} s ago", member.id))
}

fn agreement(link: &LinkStatus) -> Option<String> {
    let age = UNIX_EPOCH.elapsed().ok()?.as_secs_f64() - link.agreed_at?;
    Some(format!("{} {:.0} s ago", link.from, age.max(0.0)))
}

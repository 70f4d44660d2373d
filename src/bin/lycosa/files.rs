//! `lycosa cat`, `verify`, `backup` and `restore`.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{ArgAction, ArgMatches, Command, value_parser};
use lycosa::internal::admin::{
    self, Filter, Goal, RestoredSet, Target, ToolError, Verification, VerifiedFile,
};
use serde_json::json;

use crate::arguments::{Given, flag, json, node, option, out, print, required};
use crate::{Outcome, table};

const VERIFY_NOTES: &str = "The node may be running. The exit status is 0 if all is well, 1 if not, and 2 if the directory cannot be read.";
const BACKUP_NOTES: &str = "It copies the snapshots and the xlogs, so the backup can be restored to any point that they \
cover. At an address the user needs the role 'replication'. A Tarantool's address gives only the present data, without \
the rows of local spaces. It warns if the node may lack rows of its replica set.

From a router's address it fetches the present data of every replica set, with the same login, while no bucket moves.

Start a node from a backup through `lycosa restore`, not on the backup itself.";
const RESTORE_NOTES: &str = "The result is the one member of a new replica set, with new UUIDs and the same users, so no old member \
can exchange rows with it. Empty the others' directories, and let them join it. Without a bound it takes the whole log. \
A time that the files do not reach is refused. A cluster's backup gives a directory for each replica set.

`lycosa cat` shows each row's origin, LSN and time. The rows of local spaces have origin 0.";

pub fn commands() -> [Command; 4] {
    let directory = || {
        required("DIR", "A data directory of lycosa or Tarantool, or a backup")
            .value_parser(value_parser!(PathBuf))
    };
    let lsn = |name, help| option(name, "LSN", help).value_parser(value_parser!(u64));
    [
        Command::new("cat").about("Print the rows of xlogs and snapshots as JSON lines").args([
            required("FILE", "An .xlog or a .snap")
                .num_args(1..)
                .value_parser(value_parser!(PathBuf)),
            option("space", "NAME|ID", "Only this space; may be repeated")
                .action(ArgAction::Append),
            option("origin", "ID", "Only the rows of this member; may be repeated")
                .action(ArgAction::Append)
                .value_parser(value_parser!(u8)),
            lsn("from", "Only from this LSN on"),
            lsn("to", "Only up to this one"),
            flag(
                "no-system",
                "Leave out the system spaces, and so changes of the schema and truncations",
            ),
        ]),
        Command::new("verify")
            .about("Check the checksums and the continuity of a directory's files")
            .after_help(VERIFY_NOTES)
            .args([directory(), json()]),
        Command::new("backup")
            .about("Take a consistent copy of a running node, or of a sharded cluster")
            .after_help(BACKUP_NOTES)
            .args([node(), out(), json()]),
        Command::new("restore")
            .about("Rebuild the data as it was at a position or a time, in a new directory")
            .after_help(RESTORE_NOTES)
            .args([
                directory(),
                option(
                    "to-vclock",
                    "1:500,2:7",
                    "Take the transactions that end within this position",
                )
                .value_parser(admin::parse_position)
                .group("goal"),
                option(
                    "before",
                    "ORIGIN:LSN",
                    "Take all that the log has before the transaction with this row",
                )
                .value_parser(admin::parse_row)
                .group("goal"),
                option("to-time", "TIME", "Take those up to this time, as 2026-03-01T02:59:00Z")
                    .value_parser(|text: &str| admin::parse_time(text).map(Goal::Time))
                    .group("goal"),
                out(),
                json(),
            ]),
    ]
}

pub fn cat(arguments: &ArgMatches) -> Outcome {
    let filter = Filter {
        spaces: arguments.all("space"),
        origins: arguments.all("origin"),
        from: arguments.get_one("from").copied(),
        to: arguments.get_one("to").copied(),
        hides_system: arguments.get_flag("no-system"),
    };
    match admin::cat(
        &arguments.all("FILE"),
        &filter,
        &mut BufWriter::with_capacity(1 << 16, io::stdout().lock()),
    ) {
        Err(ToolError::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => {}
        cut => cut?.iter().try_for_each(|path| {
            writeln!(io::stderr(), "note: {} ends within a block", path.display())
        })?,
    }
    Ok(())
}

pub fn verify(arguments: &ArgMatches) -> Outcome<ExitCode> {
    let directory = arguments.one::<PathBuf>("DIR");
    let found = match admin::sets_in(directory)?.map(BTreeMap::into_keys) {
        None => admin::verify(directory)?,
        Some(sets) => {
            let mut all = Verification::default();
            for set in sets {
                all.add(&set, admin::verify(&directory.join(&set))?);
            }
            all
        }
    };
    if arguments.get_flag("json") {
        print([serde_json::to_string(&found)?])?;
    } else {
        let row = |VerifiedFile { name, rows, from, to, is_good }: &VerifiedFile| {
            [
                name.clone(),
                rows.to_string(),
                from.clone(),
                to.clone(),
                if *is_good { "ok" } else { "BAD" }.into(),
            ]
        };
        let lines = table::lines(
            ["FILE", "ROWS", "FROM", "TO", "STATE"],
            found.files.iter().map(row),
            |column| column == 1,
        );
        let notes = found.notes.iter().map(|note| format!("note: {note}"));
        let decision = found.problems.is_empty().then(|| "No problems.".to_owned());
        let problems = found.problems.iter().map(|problem| format!("problem: {problem}"));
        print(
            lines.into_iter().chain([String::new()]).chain(notes).chain(decision).chain(problems),
        )?;
    }
    Ok(u8::from(!found.problems.is_empty()).into())
}

pub async fn backup(arguments: &ArgMatches) -> Outcome {
    let out = arguments.one::<PathBuf>("out");
    // It keeps every file open until that is copied.
    crate::raise_file_limit();
    let backup = arguments.target()?.backup(out).await?;
    if arguments.get_flag("json") {
        return print([serde_json::to_string(&backup)?]);
    }
    for warning in &backup.warnings {
        writeln!(io::stderr(), "warning: {warning}")?;
    }
    print([format!("{} has the data at position {}", out.display(), backup.position)])
}

pub async fn restore(arguments: &ArgMatches) -> Outcome {
    let (source, out) = (arguments.one::<PathBuf>("DIR"), arguments.one::<PathBuf>("out"));
    let goal = ["to-vclock", "before", "to-time"].iter().find_map(|name| arguments.get_one(name));
    if let Some(sets) = admin::sets_in(source)? {
        if goal.is_some() {
            return Err("a cluster's backup has one state, and no log; restore it without a position or a time".into());
        }
        let sets = admin::restore_cluster(source, sets, out)?;
        if arguments.get_flag("json") {
            return print([json!({"replicasets": sets}).to_string()]);
        }
        let row = |RestoredSet { key, buckets, replicaset, instance }: &RestoredSet| {
            [
                out.join(key).display().to_string(),
                buckets.to_string(),
                replicaset.clone(),
                instance.clone(),
            ]
        };
        return print(table::lines(
            ["DIRECTORY", "BUCKETS", "REPLICA SET", "INSTANCE"],
            sets.iter().map(row),
            |at| at == 1,
        ));
    }
    // Only the node that runs there knows that no row has come since the last in its files.
    let node = source.to_str().filter(|_| source.is_dir() && matches!(goal, Some(Goal::Time(_))));
    let survey = match node {
        Some(node) => Target::parse(node)?.survey().await,
        None => None,
    };
    // It keeps every file open.
    crate::raise_file_limit();
    let (position, replicaset) =
        admin::restore(source, goal.unwrap_or(&Goal::End), survey.as_ref(), out)?;
    print([match arguments.get_flag("json") {
        true => json!({"position": position, "replicaset": replicaset}).to_string(),
        false => format!(
            "{} has the data of position {position}, as the new replica set {replicaset}",
            out.display()
        ),
    }])
}

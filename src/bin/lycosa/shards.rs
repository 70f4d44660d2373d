//! `lycosa shards`: where the buckets are, and how a rebalance is going.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{ArgGroup, ArgMatches, Command, value_parser};
use itertools::Itertools;
use lycosa::internal::{Overview, SetOverview};
use lycosa::{Client, Config, ErrorKind, Router};

use crate::arguments::{address, flag, json, option};
use crate::{Outcome, table};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(15);
/// Further transfers are only counted.
const MAX_LISTED: usize = 10;

const NOTES: &str = "With --config it asks the storages itself, so they may be vshard's too.

The exit status is 0 if it finds no problem, 1 if it does, and 2 if it could not look.

Examples:
  lycosa shards --config cluster.toml --bootstrap
  lycosa shards admin:secret@3300 --wait 600";

pub fn command() -> Command {
    Command::new("shards")
        .about("Show where a sharded cluster's buckets are, and how a rebalance is going")
        .after_help(NOTES)
        .args([
            address("ADDRESS", "A lycosa router or storage, as user:password@host:port, or its data directory"),
            option("config", "FILE", "The cluster's configuration file, in place of an address").value_parser(value_parser!(PathBuf)),
            flag("bootstrap", "First deal out the buckets, unless the cluster has them"),
            option("wait", "SECONDS", "Wait this long for the cluster to be in balance and at rest; exit with 1 if it is not").value_parser(value_parser!(u32)),
            json(),
        ])
        .group(ArgGroup::new("cluster").args(["ADDRESS", "config"]).required(true))
}

enum Source {
    Storages(Router),
    Node(Client),
}

impl Source {
    fn of(arguments: &ArgMatches) -> Outcome<Self> {
        let Some(path) = arguments.get_one::<PathBuf>("config") else {
            return Ok(Self::Node(
                Client::new(arguments.get_one::<String>("ADDRESS"))?.with_timeout(TIMEOUT),
            ));
        };
        let mut config = Config::for_router();
        config.read_file(path)?;
        config.set("discovery_mode", "off")?;
        config.check()?;
        Ok(Self::Storages(Router::new(&config)?.with_timeout(TIMEOUT)))
    }

    async fn bootstrap(&self) -> Outcome {
        match self {
            Self::Storages(router) => _ = router.bootstrap().await?,
            // If it fails, the overview says why.
            Self::Node(client) => {
                _ = client.call_any::<Option<bool>>("vshard.router.bootstrap", [(); 0]).await?
            }
        }
        Ok(())
    }

    async fn overview(&self) -> Outcome<Overview> {
        let client = match self {
            Self::Storages(router) => return Ok(router.overview().await),
            Self::Node(client) => client,
        };
        // A storage's own user may call only this one.
        match client.call_any("vshard.storage._call", ["shards"]).await {
            Err(error) if matches!(error.kind(), ErrorKind::Aborted | ErrorKind::AccessDenied) => {}
            outcome => return Ok(outcome?),
        }
        let overview = client.call_any("vshard.router.shards", [(); 0]).await;
        Ok(overview.map_err(|error| {
            format!("{error}; give the address of a lycosa router or storage, or use --config")
        })?)
    }
}

pub async fn run(arguments: &ArgMatches) -> Outcome<ExitCode> {
    let source = Source::of(arguments)?;
    if arguments.get_flag("bootstrap") {
        source.bootstrap().await?;
    }
    let wait =
        arguments.get_one::<u32>("wait").map(|seconds| Duration::from_secs((*seconds).into()));
    let (started, progress) = (std::time::Instant::now(), indicatif::ProgressBar::new_spinner());
    let overview = loop {
        let overview = source.overview().await?;
        if overview.is_settled || wait.is_none_or(|wait| started.elapsed() >= wait) {
            break overview;
        }
        progress
            .set_message(overview.problems.first().cloned().unwrap_or_else(|| summary(&overview)));
        tokio::time::sleep(POLL_INTERVAL).await;
    };
    progress.finish_and_clear();
    let text = if arguments.get_flag("json") {
        serde_json::to_string(&overview)?
    } else {
        table(&overview)
    };
    _ = writeln!(io::stdout(), "{text}");
    let is_well = if wait.is_some() { overview.is_settled } else { overview.problems.is_empty() };
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn summary(Overview { bucket_count, to_move, is_settled, transfers, .. }: &Overview) -> String {
    match to_move {
        _ if *is_settled => format!("All {bucket_count} buckets are in place."),
        0 if transfers.is_empty() => format!("The cluster is to have {bucket_count} buckets."),
        _ => format!("Rebalancing: {to_move} of {bucket_count} buckets are yet to move."),
    }
}

fn table(overview: &Overview) -> String {
    let row = |SetOverview { id, master, weight, lock, buckets, target }: &SetOverview| {
        let count = |statuses: &[&str]| match master {
            Some(_) => {
                statuses.iter().filter_map(|status| buckets.get(*status)).sum::<u32>().to_string()
            }
            None => "?".into(),
        };
        [
            id.clone(),
            master.clone().unwrap_or("none".into()),
            if *lock { "locked".into() } else { weight.to_string() },
            count(&["active", "pinned"]),
            target.map_or("?".into(), |target| target.to_string()),
            count(&["pinned"]),
            count(&["readonly", "sending"]),
            count(&["receiving"]),
            count(&["sent", "garbage"]),
        ]
    };
    let head = [
        "REPLICA SET",
        "MASTER",
        "WEIGHT",
        "BUCKETS",
        "TARGET",
        "PINNED",
        "LEAVING",
        "ARRIVING",
        "GARBAGE",
    ];
    let lines = table::lines(head, overview.replicasets.iter().map(row), |column| column > 1);
    let lines = lines.into_iter().chain([String::new(), summary(overview)]);
    let transfers =
        overview.transfers.iter().take(MAX_LISTED).map(|transfer| format!("  {transfer}"));
    lines
        .chain(transfers)
        .chain(overview.problems.iter().map(|problem| format!("problem: {problem}")))
        .join("\n")
}

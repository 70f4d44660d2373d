//! `lycosa demo`: three nodes on loopback, one of which is stopped and catches up.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use clap::Command;
use futures_util::{StreamExt, TryStreamExt, stream};
use lycosa::schema::{Schema, SpaceSchema, Type};
use lycosa::{Client, Node, Space};
use serde::Deserialize;

use crate::{Outcome, catch_stop_signals};

const SPIDERS: Space<(u64, String)> = Space::new("spiders");
const FIRST_ROWS: Range<u64> = 0..20_000;
const MISSED_ROWS: Range<u64> = 20_000..320_000;

const TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Prints a line. Unlike `println!`, it fails instead of panicking when the reader has gone.
macro_rules! say {
    ($($text:tt)*) => { writeln!(io::stdout(), $($text)*)? };
}

pub fn command() -> Command {
    Command::new("demo").about("Show three nodes replicating, in a temporary folder")
}

pub async fn run() -> Outcome {
    let stop_signal = catch_stop_signals()?;
    let folder = tempfile::Builder::new().prefix("lycosa-demo-").tempdir()?;
    tokio::select! {
        outcome = story(folder.path()) => outcome,
        name = stop_signal => Err(format!("stopped by {name}").into()),
    }
}

async fn story(folder: &Path) -> Outcome {
    let password = uuid::Uuid::new_v4().simple().to_string();
    let start = |name, listen, peers| Member::start(name, folder, &password, listen, peers);

    say!("Starting three nodes in {}: a founds a replica set, b and c join it.", folder.display());
    let a = start("a", "127.0.0.1:0", &[]).await?;
    let founder = [a.login.clone()];
    let b = start("b", "127.0.0.1:0", &founder).await?;
    let c = start("c", "127.0.0.1:0", &founder).await?;
    let mesh = [&a, &b, &c].map(|member| member.login.clone());
    for member in [&a, &b, &c] {
        member.node.handle().configure("replication", mesh.join(",")).await?;
    }

    say!("\nEach follows the other two. Writing {} rows on a.", FIRST_ROWS.count());
    let spiders = SpaceSchema::new(SPIDERS).field("id", Type::Unsigned).field("name", Type::String);
    a.client.declare(&Schema::new().space(spiders.primary_key(["id"]))).await?;
    a.write(FIRST_ROWS).await?;
    show_when_level(&[&a, &b, &c], 2).await?;

    say!("\nStopping c, and writing {} more rows on a and b without it.", MISSED_ROWS.count());
    let address = c.address.clone();
    c.node.shutdown()?;
    let middle = MISSED_ROWS.start.midpoint(MISSED_ROWS.end);
    tokio::try_join!(a.write(MISSED_ROWS.start..middle), b.write(middle..MISSED_ROWS.end))?;
    show_when_level(&[&a, &b], 1).await?;

    say!(
        "\nStarting c again. It recovers from its own files, and is read-only until it has caught up."
    );
    let (goal, started) = (a.info().await?.rows(), Instant::now());
    let c = start("c", &address, &mesh).await?;
    while let info = c.info().await?
        && info.status != "running"
    {
        say!("  c is an {}, {} rows behind", info.status, goal - info.rows());
        pause(started, PROGRESS_INTERVAL).await?;
    }
    say!("  c caught up {:.2?} after it was started", started.elapsed());
    show_when_level(&[&a, &b, &c], 2).await?;

    let expected: Vec<_> = (FIRST_ROWS.start..MISSED_ROWS.end).map(spider).collect();
    for member in [a, b, c] {
        if member.node.handle().select(SPIDERS)? != expected {
            return Err(
                format!("node {} does not hold the rows that were written", member.name).into()
            );
        }
        member.node.shutdown()?;
    }
    say!(
        "\nAll three nodes hold the same {} rows. Run one of your own with `lycosa run`.",
        expected.len()
    );
    Ok(())
}

fn spider(id: u64) -> (u64, String) {
    (id, format!("wolf spider number {id}"))
}

async fn pause(since: Instant, interval: Duration) -> Outcome {
    tokio::time::sleep(interval).await;
    if since.elapsed() > TIMEOUT {
        Err(format!("the nodes did not catch up within {TIMEOUT:?}").into())
    } else {
        Ok(())
    }
}

/// Waits until the members are at one position and each follows `peers` others, then lists them.
async fn show_when_level(members: &[&Member], peers: usize) -> Outcome {
    let started = Instant::now();
    loop {
        let mut infos = Vec::new();
        for member in members {
            infos.push(member.info().await?);
        }
        let following =
            |info: &Info| info.links().filter(|(_, status)| *status == "follow").count();
        if infos.iter().all(|info| info.vclock == infos[0].vclock && following(info) == peers) {
            for (member, info) in members.iter().zip(infos) {
                let links: Vec<_> =
                    info.links().map(|(id, status)| format!("{id} {status}")).collect();
                let Info { id, status, vclock, .. } = &info;
                say!(
                    "  {}  {:15}  id {id}  {status}  vclock {vclock:?}  links: {}",
                    member.name,
                    member.address,
                    links.join(", ")
                );
            }
            return Ok(());
        }
        pause(started, POLL_INTERVAL).await?;
    }
}

struct Member {
    name: &'static str,
    address: String,
    /// The address with the user and password in front.
    login: String,
    client: Client,
    node: Node,
}

impl Member {
    async fn start(
        name: &'static str,
        folder: &Path,
        password: &str,
        listen: &str,
        peers: &[String],
    ) -> Outcome<Self> {
        let builder = Node::builder().data_dir(folder.join(name)).listen(listen).replication(peers);
        let node = builder.admin_password(password).start()?;
        tokio::time::timeout(TIMEOUT, node.loaded())
            .await
            .map_err(|_| format!("node {name} did not start"))??;
        let address = node.addresses()[0].clone();
        let login = format!("admin:{password}@{address}");
        Ok(Self {
            name,
            client: Client::new([&login])?.with_timeout(TIMEOUT),
            address,
            login,
            node,
        })
    }

    async fn write(&self, ids: Range<u64>) -> Outcome {
        const IN_FLIGHT: usize = 512;
        let replace = |id| async move { self.client.replace(SPIDERS, &spider(id)).await.map(drop) };
        Ok(stream::iter(ids).map(replace).buffer_unordered(IN_FLIGHT).try_collect().await?)
    }

    async fn info(&self) -> Outcome<Info> {
        Ok(self.client.call_any("box.info", ()).await?)
    }
}

/// The part of `box.info` that the demo shows.
#[derive(Deserialize)]
struct Info {
    id: u32,
    status: String,
    vclock: BTreeMap<u32, u64>,
    replication: BTreeMap<u32, Replica>,
}

#[derive(Deserialize)]
struct Replica {
    upstream: Option<Upstream>,
}

#[derive(Deserialize)]
struct Upstream {
    status: String,
}

impl Info {
    fn rows(&self) -> u64 {
        self.vclock.values().sum()
    }

    fn links(&self) -> impl Iterator<Item = (u32, &str)> {
        self.replication
            .iter()
            .filter_map(|(id, replica)| Some((*id, replica.upstream.as_ref()?.status.as_str())))
    }
}

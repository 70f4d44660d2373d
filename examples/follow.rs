//! Follows a running Tarantool or lycosa, with no disk and no id in its replica set, and prints a
//! space's content and then its changes.
//!
//! ```sh
//! cargo run --example follow -- replicator:secret@127.0.0.1:3301 spiders
//! ```

use futures_util::StreamExt;
use lycosa::{ChangeEvent, Node, Subscription};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [master, space] = Vec::from_iter(std::env::args().skip(1))
        .try_into()
        .map_err(|_| "usage: follow USER:PASSWORD@MASTER SPACE")?;

    let node =
        Node::builder().replication([master]).anonymous().in_memory().only([&space]).start()?;
    let replica = node.handle();
    tokio::spawn(replica.events().for_each(async |event| eprintln!("{event:?}")));
    replica.caught_up().await?;

    let mut changes = replica.changes(Subscription::with_content().space(space))?;
    loop {
        match changes.recv().await? {
            ChangeEvent::Content(rows) => rows.iter().for_each(|row| println!("{row}")),
            ChangeEvent::Commit(commit) => {
                commit.changes.iter().for_each(|change| println!("{change}"))
            }
            _ => {}
        }
    }
}

//! Synchronous spaces and leaders, through views, streams and the client.

use lycosa::{Client, Subscription};

use super::*;

const SURE: Space<(u64, String)> = Space::new("sure");

fn row(id: u64) -> (u64, String) {
    (id, format!("row {id}"))
}

async fn leader() -> Embedded {
    let leader = Embedded::start(|node| node.option("election_mode", "candidate"));
    leader.writable().await.unwrap();
    leader.declare(&schema().space(notes("sure").synchronous())).await.unwrap();
    leader
}

/// Returns once the write is in the log, where it waits for a quorum.
async fn write_in_vain(node: &Embedded, id: u64) -> tokio::task::JoinHandle<Option<ErrorKind>> {
    node.configure("replication_synchro_quorum", 2).await.unwrap();
    let (handle, client) = (Handle::clone(node), Client::connect([node.uri()]).await.unwrap());
    let before = client.position().await.unwrap();
    let write =
        tokio::spawn(
            async move { handle.insert(SURE, &row(id)).await.err().map(|error| error.kind()) },
        );
    while before.covers(&client.position().await.unwrap()) {}
    write
}

#[test]
fn no_view_or_stream_shows_a_write_that_is_unconfirmed_or_rolled_back() {
    run(async {
        let node = leader().await;
        node.configure("replication_synchro_timeout", 1000).await.unwrap();
        let (start, client) =
            (node.position().unwrap(), Client::connect([node.uri()]).await.unwrap());
        let after_start = || Subscription::after(start.clone()).space(SURE);
        let mut streams = vec![
            node.changes(after_start()).unwrap(),
            client.changes(after_start()).await.unwrap(),
        ];
        node.insert(SURE, &row(1)).await.unwrap();

        let write = write_in_vain(&node, 2).await;
        assert_eq!(node.select(SURE).unwrap(), [row(1)]);
        assert_eq!(client.select(SURE).await.unwrap(), [row(1)]);
        let mut content = Copy::default();
        let mut with_content = client.changes(Subscription::with_content()).await.unwrap();
        content.follow(&mut with_content, &node.position().unwrap()).await;
        assert_eq!(content.rows(SURE), [row(1)]);

        node.configure("replication_synchro_timeout", 0.01).await.unwrap();
        assert_eq!(write.await.unwrap(), Some(ErrorKind::OutcomeUnknown));
        node.configure("replication_synchro_timeout", 1000).await.unwrap();
        node.configure("replication_synchro_quorum", 1).await.unwrap();
        let end = node.insert(SURE, &row(3)).await.unwrap().position().clone();
        for changes in &mut streams {
            let mut copy = Copy::default();
            copy.follow(changes, &end).await;
            assert_eq!(copy.rows(SURE), [row(1), row(3)]);
        }

        let (node, mut copy) = (node.restart(|node| node).await, Copy::default());
        node.ready().await.unwrap();
        copy.follow(&mut node.changes(after_start()).unwrap(), &end).await;
        assert_eq!((copy.rows(SURE), copy.sources), (vec![row(1), row(3)], [2, 0]));
    });
}

#[test]
fn a_write_that_a_restart_finds_unconfirmed_reaches_views_and_streams_with_the_promotion() {
    run(async {
        let node = leader().await;
        node.configure("replication_synchro_timeout", 1000).await.unwrap();
        let write = write_in_vain(&node, 1).await;
        let node = node.restart(|node| node).await;
        assert_eq!(write.await.unwrap(), Some(ErrorKind::OutcomeUnknown));
        node.ready().await.unwrap();
        let mut changes = node.changes(Subscription::from_now()).unwrap();
        assert_eq!(node.select(SURE).unwrap(), []);
        assert_eq!(kind(node.insert(SURE, &row(2)).await), ErrorKind::ReadOnly);

        node.promote().await.unwrap();
        assert_eq!(node.select(SURE).unwrap(), [row(1)]);
        assert_eq!(next_commit(&mut changes).await.changes[0].new_row().unwrap(), Some(row(1)));
    });
}

#[test]
fn a_stream_from_now_gives_a_write_that_was_waiting_when_it_began() {
    run(async {
        let node = leader().await;
        node.configure("replication_synchro_timeout", 1000).await.unwrap();
        let _waiting = write_in_vain(&node, 1).await;
        let client = Client::connect([node.uri()]).await.unwrap();
        let mut changes = client.changes(Subscription::from_now()).await.unwrap();
        node.configure("replication_synchro_quorum", 1).await.unwrap();
        assert_eq!(next_commit(&mut changes).await.changes[0].new_row().unwrap(), Some(row(1)));
    });
}

#[test]
fn a_write_that_is_refused_as_read_only_does_not_wait_for_a_missing_quorum() {
    run(async {
        let node = leader().await;
        node.configure("replication_synchro_timeout", 1000).await.unwrap();
        let client = Client::connect([node.uri()]).await.unwrap().with_timeout(TIMEOUT);
        let (begun, written) = (client.begin().await.unwrap(), client.begin().await.unwrap());
        written.insert(SURE, &row(2)).await.unwrap();
        let _waiting = write_in_vain(&node, 1).await;
        node.configure("read_only", true).await.unwrap();

        assert_eq!(kind(begun.insert(SURE, &row(3)).await), ErrorKind::ReadOnly);
        assert_eq!(kind(written.commit().await), ErrorKind::ReadOnly);
        assert_eq!(kind(node.insert(SURE, &row(4)).await), ErrorKind::ReadOnly);
    });
}

#[test]
fn a_client_that_knows_only_a_follower_writes_to_the_leader() {
    run(async {
        let leader = leader().await;
        let follower = Embedded::start(|node| {
            node.replication([leader.uri()]).option("election_mode", "voter")
        });
        follower.caught_up().await.unwrap();
        leader.configure("replication", follower.uri()).await.unwrap();

        let client = Client::new([follower.uri()]).unwrap().with_timeout(TIMEOUT);
        client.insert(SURE, &row(1)).await.unwrap();
        assert_eq!(follower.linearizable_view().await.unwrap().get(SURE, 1).unwrap(), Some(row(1)));
        assert_eq!(
            client.begin_linearizable().await.unwrap().get(SURE, 1).await.unwrap(),
            Some(row(1))
        );
        let refusal = follower.local().insert(SURE, &row(2)).await.unwrap_err().to_string();
        assert!(
            refusal.ends_with(&format!("write to {}", leader.node.addresses()[0])),
            "{refusal}"
        );
    });
}

#[test]
fn a_space_that_is_declared_synchronous_must_be_so() {
    run(async {
        let node = leader().await;
        let declared = node.declare(&Schema::new().space(notes("notes").synchronous())).await;
        assert_eq!(kind(declared), ErrorKind::SchemaMismatch);
    });
}

#[test]
fn a_leader_whose_store_is_stuck_is_replaced() {
    run(async {
        let leader = leader().await;
        let follower =
            || crate::support::Server::lycosa().with("replication", leader.uri()).started();
        let mut followers = [follower(), follower()];
        let list = vec![leader.uri(), followers[0].uri(), followers[1].uri()];
        leader.configure("replication", list.join(",")).await.unwrap();
        for follower in &mut followers {
            follower.configure("replication", list.clone());
            follower.configure("election_mode", "candidate");
        }
        leader.insert(SURE, &row(1)).await.unwrap();

        let (release, released) = std::sync::mpsc::channel::<()>();
        let stuck = leader.transaction(move |_| Ok(released.recv().ok()));
        let elected = tokio::task::spawn_blocking(move || {
            crate::support::wait_until("a new leader", || {
                followers.iter().any(|follower| follower.info()["ro"] == false)
            });
            drop(release);
            followers
        });
        let (_, followers) = tokio::join!(stuck, elected);
        let successor =
            followers.unwrap().into_iter().find(|node| node.info()["ro"] == false).unwrap();
        let client = Client::connect([successor.uri()]).await.unwrap();
        assert_eq!(client.select(SURE).await.unwrap(), [row(1)]);
    });
}

//! Conflicts, divergence and rejoins, as the host of a node sees them.

use lycosa::{Conflict, LinkState, Resolution, Subscription};

use super::*;
use crate::conflicts::journal;
use crate::rejoin::outrun;
use crate::support::proxy::Proxy;
use crate::support::{SPACE, Server, json, wait_until};

const ROWS: Space<(u64, String)> = Space::new("s512");

fn member_of(master: String, folder: &TempDir) -> Builder {
    Node::builder().data_dir(folder.path()).replication([master]).option("replication_timeout", 0.5)
}

#[test]
fn a_resolver_settles_each_conflict_and_one_that_fails_stops_the_link() {
    let (master, folder) = (Server::lycosa().with_space(), tempfile::tempdir().unwrap());
    let resolve = |conflict: &Conflict| {
        assert_eq!((&*conflict.space, &*conflict.index, conflict.origin), ("s512", "primary", 1));
        let ((id, local), (_, remote)): ((u64, String), (u64, String)) =
            (conflict.local.decode()?, conflict.remote.decode()?);
        match id {
            1 => Ok(Resolution::KeepLocal),
            2 => Ok(Resolution::TakeRemote),
            3 => Resolution::replace(&(id, format!("{local} and {remote}"))),
            _ => panic!("no rule for this key"),
        }
    };
    let node = member_of(master.uri(), &folder).on_conflict(resolve).start().unwrap();
    run(async {
        let db = node.handle();
        db.writable().await.unwrap();
        for id in 1..=4 {
            db.insert(ROWS, &(id, "mine".into())).await.unwrap();
        }
        master.client().fill(1..=5);
        assert_eq!(db.stranded().await.kind(), ErrorKind::DuplicateKey);
        db.delete(ROWS, 4).await.unwrap();
        db.resume().await.unwrap();
        wait_until("the link to resume", || db.count(ROWS).unwrap() == 5);
    });
    node.shutdown().unwrap();
    let actions =
        journal(folder.path()).into_iter().map(|entry| json!([entry["action"], entry["stored"]]));
    assert_eq!(
        serde_json::Value::from_iter(actions),
        json!([
            ["skipped", null],
            ["replaced", [2, "row 2"]],
            ["replaced", [3, "mine and row 3"]],
            ["stopped", null]
        ])
    );
    let node = member_of(master.uri(), &folder).start().unwrap();
    run(node.handle().caught_up()).unwrap();
    let texts = node.handle().select(ROWS).unwrap().into_iter().map(|(_, text)| text);
    assert_eq!(Vec::from_iter(texts), ["mine", "row 2", "mine and row 3", "row 4", "row 5"]);
}

#[test]
fn a_rejoin_ends_the_streams_and_leaves_the_host_with_the_new_data() {
    let (mut master, folder) = (Server::lycosa().with_space(), tempfile::tempdir().unwrap());
    let proxy = Proxy::to(&master);
    let node =
        member_of(proxy.uri(), &folder).option("replication_rejoin_delay", 0).start().unwrap();
    run(async {
        let db = node.handle();
        db.caught_up().await.unwrap();
        let (old, mut changes) =
            (db.view().unwrap(), db.changes(Subscription::from_now()).unwrap());
        proxy.cut();
        outrun(&mut master);
        proxy.mend();
        let ending = async {
            loop {
                if let Err(error) = changes.recv().await {
                    break error.kind();
                }
            }
        };
        tokio::select! {
            kind = ending => assert_eq!(kind, ErrorKind::PositionGone),
            error = db.stranded() => panic!("{error}"),
        }
        db.caught_up().await.unwrap();
        assert_eq!((db.count(ROWS).unwrap(), old.count(ROWS).unwrap()), (2, 0));
        assert_eq!(db.status().links[0].state, LinkState::Follow);

        db.insert(ROWS, &(9, "no peer has this".into())).await.unwrap();
        db.rejoin(None).await.unwrap();
        let mut changes = db.changes(Subscription::from_now()).unwrap();
        master.client().insert(SPACE, json!([4, "later"])).unwrap();
        while !matches!(changes.recv().await.unwrap(), ChangeEvent::Commit(_)) {}
        assert_eq!(
            Vec::from_iter(db.select(ROWS).unwrap().into_iter().map(|(id, _)| id)),
            [2, 3, 4]
        );
    });
}

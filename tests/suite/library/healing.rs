//! Conflicts, divergence and rejoins, as the host of a node sees them.

use lycosa::{Client, Conflict, ConflictKind, LinkState, Resolution, Subscription};

use super::*;
use crate::conflicts::journal;
use crate::rejoin::outrun;
use crate::support::proxy::Proxy;
use crate::support::server::unused_address;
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
fn a_resolver_sees_every_kind_of_conflict_and_a_stream_ends_with_the_same_rows() {
    let (master, folder) = (Server::lycosa().with_space(), tempfile::tempdir().unwrap());
    let (proxy, (sender, seen)) = (Proxy::to(&master), std::sync::mpsc::channel());
    let resolve = move |conflict: &Conflict| {
        let (id, _): (u64, String) = conflict.local.decode()?;
        sender.send((id, conflict.kind)).unwrap();
        Ok(Resolution::Default)
    };
    let builder = member_of(proxy.uri(), &folder).option("replication_resolve_conflict", true);
    let node = builder.on_conflict(resolve).start().unwrap();
    master.client().fill(1..=3);
    run(async {
        let db = node.handle();
        db.writable().await.unwrap();
        wait_until("the rows", || db.count(ROWS).unwrap() == 3);
        let mut changes = db.changes(Subscription::with_content()).unwrap();
        proxy.cut();
        db.replace(ROWS, &(1, "mine".into())).await.unwrap();
        db.replace(ROWS, &(2, "mine".into())).await.unwrap();
        db.delete(ROWS, 3).await.unwrap();
        master.put(json!([1, "theirs"]));
        master.client().delete(SPACE, json!([2])).unwrap();
        master.put(json!([3, "theirs"]));
        master.client().fill([4]);
        db.insert(ROWS, &(4, "mine".into())).await.unwrap();
        proxy.mend();
        let expected = [(1, "theirs"), (3, "theirs"), (4, "row 4")].map(|(id, it)| (id, it.into()));
        wait_until("the master's rows", || db.select(ROWS).unwrap() == expected);
        use ConflictKind::*;
        let kinds = [(1, Overwrite), (2, RemoteDelete), (3, LocalDelete), (4, Duplicate)];
        assert_eq!(Vec::from_iter(seen.try_iter()), kinds);

        let (end, mut copy) = (db.view().unwrap().position().clone(), Copy::default());
        copy.follow(&mut changes, &end).await;
        assert_eq!(copy.rows(ROWS), expected);
    });
}

#[test]
fn a_resolver_that_only_compares_rows_leaves_two_masters_equal_after_a_deletion_too() {
    let greater = |conflict: &Conflict| {
        let (local, remote): ((u64, String), _) =
            (conflict.local.decode()?, conflict.remote.decode()?);
        Ok(if local < remote { Resolution::TakeRemote } else { Resolution::KeepLocal })
    };
    let (hub, folders) = (Server::lycosa().with_space(), [(); 2].map(|()| TempDir::new().unwrap()));
    hub.client().fill(1..=3);
    let addresses = [(); 2].map(|()| unused_address());
    let wires = addresses.each_ref().map(|address| Proxy::to_address(address));
    wires.iter().for_each(Proxy::cut);
    let start = |side: usize| {
        let builder = member_of(hub.uri(), &folders[side]).listen(&addresses[side]);
        let list = [hub.uri(), wires[1 - side].uri()];
        let builder = builder.replication(list).option("replication_connect_quorum", 1);
        builder.option("replication_connect_timeout", 0.1).on_conflict(greater).start().unwrap()
    };
    let nodes = [0, 1].map(start);
    run(async {
        let [a, b] = nodes.each_ref().map(|node| node.handle());
        for db in [&a, &b] {
            db.writable().await.unwrap();
        }
        a.replace(ROWS, &(1, "greater".into())).await.unwrap();
        b.replace(ROWS, &(1, "but later".into())).await.unwrap();
        a.replace(ROWS, &(2, "written".into())).await.unwrap();
        b.delete(ROWS, 2).await.unwrap();
        a.delete(ROWS, 3).await.unwrap();
        b.replace(ROWS, &(3, "written".into())).await.unwrap();
        wires.iter().for_each(Proxy::mend);
        wait_until("equal positions", || {
            a.view().unwrap().position() == b.view().unwrap().position()
        });
        let expected =
            [(1, "greater"), (2, "written"), (3, "written")].map(|(id, it)| (id, it.into()));
        assert_eq!([a, b].map(|db| db.select(ROWS).unwrap()), [expected.clone(), expected]);
    });
}

#[test]
fn a_stream_that_moves_to_the_other_master_after_a_split_ends_with_the_same_rows() {
    let (master, folder) = (Server::lycosa().with_space(), tempfile::tempdir().unwrap());
    let (proxy, address) = (Proxy::to(&master), unused_address());
    let node = member_of(proxy.uri(), &folder).listen(&address).start().unwrap();
    run(async {
        let db = node.handle();
        db.writable().await.unwrap();
        let first = Client::connect([master.uri()]).await.unwrap();
        let second = Client::connect([format!("admin:{PASSWORD}@{address}")]).await.unwrap();
        proxy.cut();
        for id in 1..=2 {
            db.replace(ROWS, &(id, "earlier".into())).await.unwrap();
        }
        master.put(json!([1, "later"]));
        master.client().delete(SPACE, json!([2])).unwrap();
        let start = first.position().await.unwrap();
        proxy.mend();
        wait_until("the fixups", || db.view().unwrap().position().to_string().contains(",2:4"));
        let (resumed, end) =
            (Subscription::after(start.clone()), db.view().unwrap().position().clone());
        for mut changes in
            [db.changes(resumed.clone()).unwrap(), second.changes(resumed).await.unwrap()]
        {
            let mut copy = Copy::default();
            copy.follow(&mut first.changes(Subscription::with_content()).await.unwrap(), &start)
                .await;
            copy.has_moved = true;
            copy.follow(&mut changes, &end).await;
            assert_eq!(copy.rows(ROWS), [(1, "later".into())]);
        }
    });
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

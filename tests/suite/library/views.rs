//! What a view shows, and reading one's writes on another node.

use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::StreamExt;
use futures_util::future::join_all;
use lycosa::{NodeEvent, Role, Update};

use super::*;

#[test]
fn views_on_other_threads_see_whole_transactions_and_never_go_back() {
    let (db, is_done) = (run(Embedded::master(|node| node)), AtomicBool::new(false));
    run(fill(&db, 0..5000));
    let first = db.view().unwrap();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let mut last = first.position();
            while !is_done.load(Ordering::Relaxed) {
                let view = db.view().unwrap();
                for index in [SPIDERS.into(), BY_GENUS, BY_NAME] {
                    assert_eq!(
                        view.iter(index).unwrap().map(|row| row.unwrap().legs).sum::<i64>(),
                        40_000
                    );
                }
                assert!(view.position().covers(&last));
                last = view.position();
            }
        });
        let mut random = fastrand::Rng::with_seed(1);
        for _ in (0..60).take_while(|_| !reader.is_finished()) {
            run(join_all((0..50).map(|_| {
                let (from, to) = (random.u64(0..5000), random.u64(0..5000));
                db.transaction(move |transaction| {
                    transaction.update(
                        SPIDERS,
                        from,
                        Update::new().subtract("legs", 1).set("genus", to.to_string()),
                    )?;
                    transaction.update(SPIDERS, to, Update::new().add("legs", 1)).map(drop)
                })
            })));
        }
        is_done.store(true, Ordering::Relaxed);
    });
    assert_eq!(first.select(SPIDERS).unwrap(), Vec::from_iter((0..5000).map(spider)));
    assert_ne!(db.select(SPIDERS).unwrap(), first.select(SPIDERS).unwrap());
}

#[test]
fn a_view_equals_the_data_through_any_mix_of_writes_and_schema_changes() {
    run(async {
        let (db, mut random) =
            (Embedded::master(|node| node.in_memory()).await, fastrand::Rng::with_seed(2));
        let mut kept = Vec::new();
        for _ in 0..300 {
            let turn = (0..random.u8(1..8))
                .map(|_| (random.u8(0..40), random_write(&mut random), random_write(&mut random)));
            let turn = turn.map(|(choice, before, after)| {
                db.transaction(move |transaction| {
                    _ = transaction.write(before);
                    match choice {
                        0 => transaction.truncate(SPIDERS)?,
                        1 => transaction
                            .drop_space(SPIDERS)
                            .and_then(|()| transaction.declare(&schema()))?,
                        2 => transaction.drop_index(BY_GENUS)?,
                        3 => return Err(lycosa::Error::abort("undone")),
                        _ => {}
                    }
                    _ = transaction.write(after);
                    Ok(())
                })
            });
            join_all(turn).await;
            db.declare(&schema()).await.unwrap();
            let read = |transaction: &mut lycosa::Transaction| {
                Ok([transaction.select(SPIDERS)?, transaction.select(BY_GENUS)?])
            };
            let (expected, view) = (db.transaction(read).await.unwrap().0, db.view().unwrap());
            kept.push((view, expected));
            for (view, expected) in &kept {
                assert_eq!(
                    [view.select(SPIDERS).unwrap(), view.select(BY_GENUS).unwrap()],
                    *expected
                );
            }
            // With none kept, the indexes are changed in place.
            kept.retain(|_| random.u8(..) < 60);
        }
    });
}

#[test]
fn any_node_can_wait_for_a_write_but_not_for_one_of_another_replica_set() {
    run(async {
        let master = Embedded::master(|node| node).await;
        let member = Embedded::start(|node| node.replication([master.uri()]));
        let blind =
            Embedded::start(|node| node.replication([master.uri()]).anonymous().without_views());
        member.writable().await.unwrap();
        master.configure("replication", member.uri()).await.unwrap();
        for id in 0..100 {
            let (writer, reader) =
                if id % 2 == 0 { (&master, &member) } else { (&member, &master) };
            let text = writer.insert(SPIDERS, &spider(id)).await.unwrap().position().to_string();
            reader.wait_for(&text.parse().unwrap()).await.unwrap();
            assert_eq!(reader.get(SPIDERS, id).unwrap(), Some(spider(id)));
        }
        blind.wait_for(&master.position().unwrap()).await.unwrap();
        let client = lycosa::Client::connect([blind.uri()]).await.unwrap();
        assert_eq!(client.select(SPIDERS).await.unwrap().len(), 100);
        assert_eq!(kind(blind.view()), ErrorKind::Unsupported);

        let stranger = Embedded::master(|node| node.in_memory()).await;
        assert_eq!(
            kind(master.wait_for(&stranger.position().unwrap()).await),
            ErrorKind::ForeignPosition
        );
    });
}

#[test]
fn a_node_that_cannot_load_says_so_and_ends_every_wait_when_it_is_stopped() {
    run(async {
        let master = Embedded::master(|node| node).await;
        let db =
            Embedded::start(|node| node.replication([master.uri().replace(PASSWORD, "wrong")]));
        let (handle, mut events) = (db.node.handle(), db.events());
        let names_cause = |event| matches!(event, NodeEvent::Role(Role::Loading { activity, .. }) if activity.contains("credentials are invalid"));
        while !names_cause(events.next().await.unwrap()) {}
        assert_eq!(kind(handle.view()), ErrorKind::Unavailable);
        let (ready, deleted, stopped) =
            tokio::join!(handle.caught_up(), handle.delete(SPIDERS, 1), db.node.stop());
        assert_eq!([kind(ready), kind(deleted)], [ErrorKind::Stopped; 2]);
        stopped.unwrap();
    });
}

#[test]
fn a_write_that_the_log_refuses_is_in_no_view_and_no_stream() {
    run(async {
        let db = Embedded::master(|node| node.option("wal_max_size", 1)).await;
        let before = fill(&db, 0..3).await;
        let mut changes = db.changes(lycosa::Subscription::with_content()).unwrap();
        // Each write starts a new file, and this is in the way of the next.
        let obstacle = db
            .folder
            .path()
            .join(format!("{:020}.xlog.inprogress", before.lsns().next().unwrap().1));
        std::fs::create_dir(&obstacle).unwrap();
        let (deleted, dropped) = tokio::join!(
            db.delete(SPIDERS, 1),
            db.transaction(|transaction| transaction.drop_space(NOTES))
        );
        assert_eq!([kind(deleted), kind(dropped)], [ErrorKind::Disk; 2]);
        assert_eq!(
            (db.position().unwrap(), db.count(SPIDERS).unwrap(), db.count(NOTES).unwrap()),
            (before, 3, 0)
        );

        std::fs::remove_dir(obstacle).unwrap();
        let mut copy = Copy::default();
        copy.follow(&mut changes, &fill(&db, 3..4).await).await;
        assert_eq!(
            (copy.rows(SPIDERS), copy.sources),
            (Vec::from_iter((0..4).map(spider)), [1, 0])
        );
        assert_eq!(db.select(SPIDERS).unwrap(), copy.rows(SPIDERS));
    });
}

#[test]
fn a_node_stops_while_other_threads_read_it() {
    for _ in 0..30 {
        let Embedded { node, handle, .. } = run(Embedded::master(|node| node.in_memory()));
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let read = || {
                while !is_done.load(Ordering::Relaxed) {
                    _ = handle.get(SPIDERS, 1)
                }
            };
            let _readers = [scope.spawn(read), scope.spawn(read)];
            node.shutdown().unwrap();
            is_done.store(true, Ordering::Relaxed);
        });
        assert_eq!(kind(handle.get(SPIDERS, 1)), ErrorKind::Stopped);
    }
}

#[test]
fn a_replica_that_has_fallen_behind_its_masters_files_catches_up_by_fetching_the_data_again() {
    run(async {
        let forgetful =
            |node: Builder| node.option("checkpoint_count", 1).option("replication_anon_ttl", 0);
        let master = Embedded::master(forgetful).await;
        let replica = Embedded::start(|node| {
            node.replication([master.uri()]).anonymous().option("replication_rejoin_delay", 0)
        });
        replica.caught_up().await.unwrap();
        let master = master.restart(|node| forgetful(node).listen("")).await;
        fill(&master, 0..3).await;
        master.checkpoint().await.unwrap();
        let master = master.restart(|node| node).await;
        replica.configure("replication", master.uri()).await.unwrap();
        replica.caught_up().await.unwrap();
        assert_eq!(replica.count(SPIDERS).unwrap(), 3);
    });
}

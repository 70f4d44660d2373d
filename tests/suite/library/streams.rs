//! Change streams of an embedded node.

use futures_util::StreamExt;
use futures_util::future::join_all;
use lycosa::{Operation, Subscription, Update};

use super::*;
use crate::support::{assert_has, json};

/// Some transactions of one write and some of several. Returns a position after them.
pub async fn churn(db: &Handle, random: &mut fastrand::Rng, count: usize) -> Position {
    let transactions = (0..count).map(|_| {
        let (writes, truncates) = (
            Vec::from_iter((0..random.u8(1..4)).map(|_| random_write(random))),
            random.u8(..) == 0,
        );
        db.transaction(move |transaction| {
            writes.into_iter().for_each(|write| _ = transaction.write(write));
            if truncates { transaction.truncate(SPIDERS) } else { Ok(()) }
        })
    });
    join_all(transactions).await;
    // So that the last commit is one that every stream gives.
    fill(db, 99..100).await
}

#[test]
fn a_stream_gives_whole_transactions_of_its_spaces_with_old_and_new_rows() {
    run(async {
        let db = Embedded::master(|node| node).await;
        db.declare(&Schema::new().space(notes("own").local())).await.unwrap();
        fill(&db, 0..2).await;
        let mut changes = db.changes(Subscription::from_now().space(SPIDERS)).unwrap();
        let mut all = db.changes(Subscription::from_now()).unwrap();
        assert_eq!(changes.recv().await.unwrap().position(), Some(&db.position().unwrap()));

        db.insert(Space::new("own"), &(1, "never streamed")).await.unwrap();
        db.insert(NOTES, &(1, "other space".into())).await.unwrap();
        _ = db
            .transaction::<()>(|transaction| {
                transaction.delete(SPIDERS, 0).and(Err(lycosa::Error::abort("undone")))
            })
            .await;
        let ((), position) = db
            .transaction(|transaction| {
                transaction.insert(SPIDERS, &spider(2))?;
                transaction.delete(NOTES, 1)?;
                transaction.update(SPIDERS, 1, Update::new().set("legs", 7))?;
                transaction.delete(BY_NAME, "spider 0")?;
                transaction.delete(Space::<()>::new("own"), 1).map(drop)
            })
            .await
            .unwrap();
        let commit = next_commit(&mut changes).await;
        let rows = commit.changes.iter().map(|change| {
            (change.operation(), change.old_row().unwrap(), change.new_row().unwrap())
        });
        let expected = [
            (Operation::Insert, None, Some(spider(2))),
            (Operation::Replace, Some(spider(1)), Some(Spider { legs: 7, ..spider(1) })),
            (Operation::Delete, Some(spider(0)), None),
        ];
        assert_eq!(
            (rows.collect(), commit.position, commit.origin),
            (expected.to_vec(), position, 1)
        );
        assert_eq!(
            commit.changes[2].to_string().parse::<serde_json::Value>().unwrap(),
            json!({"space": "spiders", "space_id": 512, "operation": "delete", "key": [0], "old": [0, "genus 0", "spider 0", 8]})
        );
        assert_eq!(
            [next_commit(&mut all).await.changes.len(), next_commit(&mut all).await.changes.len()],
            [1, 4]
        );

        let later = db.insert(NOTES, &(2, "moves the position".into())).await.unwrap();
        assert!(
            matches!(changes.recv().await.unwrap(), ChangeEvent::Reached(at) if at == *later.position())
        );
        assert_eq!(
            kind(db.changes(Subscription::from_now().space("ants"))),
            ErrorKind::NoSuchSpace
        );
        assert_eq!(kind(db.changes(Subscription::from_now().space("own"))), ErrorKind::Invalid);

        db.node.stop().await.unwrap();
        assert_eq!(changes.map(kind).collect::<Vec<_>>().await, [ErrorKind::Stopped]);
    });
}

#[test]
fn a_consumer_of_any_speed_gets_the_content_and_then_the_tail_with_no_hole_or_repeat() {
    run(async {
        let db = Embedded::master(|node| {
            node.option("change_buffer_size", 100_000).option("wal_max_size", 50_000)
        })
        .await;
        let mut random = fastrand::Rng::with_seed(3);
        fill(&db, 0..20_000).await;
        let open =
            || (Copy::default(), db.changes(Subscription::with_content().space(SPIDERS)).unwrap());
        let [(mut quick, mut quick_changes), (mut slow, mut slow_changes)] = [open(), open()];
        // It stalls in the midst of the content.
        slow.take(slow_changes.recv().await.unwrap());
        quick.follow(&mut quick_changes, &db.position().unwrap()).await;
        for round in 0..100 {
            let goal = churn(&db, &mut random, 30).await;
            quick.follow(&mut quick_changes, &goal).await;
            if round % 50 == 49 {
                slow.follow(&mut slow_changes, &goal).await;
                assert_eq!(slow.rows(SPIDERS), db.select(SPIDERS).unwrap());
            }
        }
        assert_eq!(quick.rows(SPIDERS), db.select(SPIDERS).unwrap());
        assert_eq!((slow.sources, slow.sources[1]), (quick.sources, 0));
    });
}

#[test]
fn a_saved_position_resumes_after_a_restart_and_on_another_node_until_its_files_are_gone() {
    run(async {
        let (master, mut random) =
            (Embedded::master(|node| node).await, fastrand::Rng::with_seed(4));
        let follow = |node: Builder| {
            node.replication([master.uri()]).anonymous().option("checkpoint_count", 1)
        };
        let (mut copy, replica) = (Copy::default(), Embedded::start(follow));
        replica.caught_up().await.unwrap();
        let first = master.position().unwrap();
        copy.follow(
            &mut replica.changes(Subscription::with_content()).unwrap(),
            &churn(&master, &mut random, 100).await,
        )
        .await;

        replica.wait_for(&churn(&master, &mut random, 100).await).await.unwrap();
        let replica = replica.restart(follow).await;
        replica.ready().await.unwrap();
        for node in [&replica, &master, &replica] {
            let saved = serde_json::to_string(&copy.position).unwrap();
            let mut changes =
                node.changes(Subscription::after(serde_json::from_str(&saved).unwrap())).unwrap();
            copy.follow(&mut changes, &churn(&master, &mut random, 100).await).await;
            assert_eq!(copy.rows(SPIDERS), master.select(SPIDERS).unwrap());
        }
        assert_eq!(copy.sources[1], 0, "some came without their old rows");

        replica.checkpoint().await.unwrap();
        let mut late = replica.changes(Subscription::after(first.clone())).unwrap();
        assert_eq!(late.recv().await.unwrap().position(), Some(&first));
        let gone = late.recv().await.unwrap_err();
        assert_eq!(
            (gone.kind(), kind(late.recv().await)),
            (ErrorKind::PositionGone, ErrorKind::PositionGone)
        );
        assert_has(gone.to_string(), "start again from the content");
    });
}

#[test]
fn a_space_that_has_opted_out_gives_requests_however_quick_its_consumer_is() {
    run(async {
        let db = Embedded::master(|node| node.option("wal_without_old_rows", "spiders")).await;
        let (mut copy, mut random) = (Copy::default(), fastrand::Rng::with_seed(5));
        let mut changes = db.changes(Subscription::with_content()).unwrap();
        for _ in 0..10 {
            copy.follow(&mut changes, &churn(&db, &mut random, 5).await).await;
        }
        assert_eq!(copy.rows(SPIDERS), db.select(SPIDERS).unwrap());
        db.update(SPIDERS, 99, Update::new().set("legs", 1)).await.unwrap();
        assert_eq!(next_commit(&mut changes).await.changes[0].operation(), Operation::Update);
        for text in ["old", "new"] {
            db.replace(NOTES, &(1, text.into())).await.unwrap();
        }
        next_commit(&mut changes).await;
        let replaced = next_commit(&mut changes).await.changes.remove(0);
        assert_eq!(replaced.old_row().unwrap(), Some((1, "old".to_owned())));
    });
}

#[test]
fn a_position_from_elsewhere_or_from_lost_rows_is_refused() {
    run(async {
        let [db, other] =
            [Embedded::master(|node| node).await, Embedded::master(|node| node).await];
        for position in [other.position().unwrap(), "1:999".parse().unwrap()] {
            assert_eq!(kind(db.changes(Subscription::after(position))), ErrorKind::ForeignPosition);
        }
    });
}

#[test]
fn without_a_log_a_consumer_that_falls_behind_is_told_so_in_the_content_and_in_the_tail() {
    run(async {
        let db = Embedded::master(|node| node.in_memory().option("change_buffer_size", 0)).await;
        fill(&db, 0..20_000).await;
        let stalled = [Subscription::with_content(), Subscription::from_now()]
            .map(|start| db.changes(start).unwrap());
        for id in 0..10 {
            fill(&db, id..id + 1).await;
        }
        for changes in stalled {
            let last = changes.collect::<Vec<_>>().await.pop().unwrap();
            assert_has(last.unwrap_err().to_string(), "keeps only change_buffer_size");
        }
    });
}

#[test]
fn a_space_that_is_dropped_and_made_again_is_followed_and_one_that_is_renamed_ends_the_stream() {
    run(async {
        let (db, mut copy) = (Embedded::master(|node| node).await, Copy::default());
        fill(&db, 0..5).await;
        let mut changes = db.changes(Subscription::with_content().space(SPIDERS)).unwrap();
        db.transaction(|transaction| transaction.drop_space(SPIDERS)).await.unwrap();
        db.declare(&schema()).await.unwrap();
        copy.follow(&mut changes, &fill(&db, 7..9).await).await;
        assert_eq!(copy.rows(SPIDERS), [spider(7), spider(8)]);
        db.update(DEFINITIONS, 513, Update::new().set(2, "old notes")).await.unwrap();
        db.update(DEFINITIONS.index("name"), "spiders", Update::new().set(2, "old spiders"))
            .await
            .unwrap();
        assert_has(
            changes.collect::<Vec<_>>().await.pop().unwrap().unwrap_err().to_string(),
            "was renamed to 'old spiders'",
        );
    });
}

const DEFINITIONS: Space<serde_json::Value> = Space::new("_space");

/// A log has ids, and the definitions at hand are newer than its rows.
#[test]
fn a_stream_from_a_log_ends_with_an_error_if_it_cannot_tell_whose_rows_it_has_passed() {
    fn define(transaction: &mut lycosa::Transaction, id: u32, name: &str) -> lycosa::Result<()> {
        transaction.replace(DEFINITIONS, &json!([id, 1, name, "memtx", 0, {}, []])).map(drop)
    }
    fn create(transaction: &mut lycosa::Transaction, id: u32, name: &str) -> lycosa::Result<()> {
        transaction.insert(DEFINITIONS, &json!([id, 1, name, "memtx", 0, {}, []])).map(drop)
    }
    type Step = fn(&mut lycosa::Transaction) -> lycosa::Result<()>;
    let cases: [(Option<&str>, bool, &[Step]); 8] = [
        (Some("notes"), false, &[|t| t.drop_space(NOTES), |t| create(t, 600, "notes")]),
        (Some("other"), false, &[|t| t.drop_space(NOTES), |t| create(t, 513, "other")]),
        (None, false, &[|t| t.drop_space(NOTES), |t| create(t, 513, "other")]),
        (Some("other"), false, &[|t| define(t, 513, "other")]),
        (
            Some("other"),
            false,
            &[|t| t.update(DEFINITIONS, 513, Update::new().set("name", "other")).map(drop)],
        ),
        (None, true, &[|t| t.drop_space(NOTES), |t| create(t, 600, "notes")]),
        (Some("spiders"), true, &[|t| t.drop_space(NOTES), |t| create(t, 513, "other")]),
        (Some("new"), true, &[|t| create(t, 600, "new"), |t| define(t, 600, "new")]),
    ];
    for (number, (space, is_sure, steps)) in cases.into_iter().enumerate() {
        run(async {
            let db = Embedded::master(|node| node).await;
            let start = Subscription::after(db.position().unwrap());
            let start = space.into_iter().fold(start, Subscription::space);
            db.insert(NOTES, &(1, "whose?".into())).await.unwrap();
            for step in steps {
                db.transaction(*step).await.unwrap();
            }
            let goal = fill(&db, 0..1).await;
            let db = db.restart(|node| node).await;
            let client = lycosa::Client::connect([db.uri()]).await.unwrap();
            db.ready().await.unwrap();
            for mut changes in
                [db.changes(start.clone()).unwrap(), client.changes(start).await.unwrap()]
            {
                let outcome = loop {
                    match changes.recv().await {
                        Ok(event) if !event.position().is_some_and(|at| at.covers(&goal)) => {}
                        outcome => break outcome.map(drop).map_err(|error| error.kind()),
                    }
                };
                assert_eq!(
                    outcome,
                    if is_sure { Ok(()) } else { Err(ErrorKind::PositionGone) },
                    "case {number}"
                );
            }
        });
    }
}

#[test]
fn a_stream_of_two_masters_rows_moves_between_them_though_their_orders_differ() {
    run(async {
        let (first, mut random) =
            (Embedded::master(|node| node).await, fastrand::Rng::with_seed(7));
        let second = Embedded::start(|node| {
            node.replication([first.uri()]).option("change_buffer_size", 5000)
        });
        second.writable().await.unwrap();
        first.configure("replication", second.uri()).await.unwrap();
        let mut copy = Copy::default();
        copy.follow(
            &mut first.changes(Subscription::with_content()).unwrap(),
            &first.position().unwrap(),
        )
        .await;
        for (round, node) in (0..20).zip([&first, &second].into_iter().cycle()) {
            let notes = Vec::from_iter((0..30).map(|id| (id, format!("round {round}"))));
            let (spiders, _) = tokio::join!(
                churn(&first, &mut random, 30),
                join_all(notes.iter().map(|note| second.replace(NOTES, note)))
            );
            let mut changes =
                node.changes(Subscription::after(copy.position.clone().unwrap())).unwrap();
            // It stops half way, at a position that the other node never had.
            copy.follow(&mut changes, &spiders).await;
        }
        first.wait_for(&second.position().unwrap()).await.unwrap();
        let mut changes =
            second.changes(Subscription::after(copy.position.clone().unwrap())).unwrap();
        copy.follow(&mut changes, &first.position().unwrap()).await;
        assert_eq!(
            (copy.rows(SPIDERS), copy.rows(NOTES)),
            (first.select(SPIDERS).unwrap(), first.select(NOTES).unwrap())
        );
    });
}

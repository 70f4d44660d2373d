//! Typed reads, writes and transactions on an embedded node.

use std::ops::Bound;

use lycosa::{Error, Update};

use super::*;
use crate::support::assert_has;

#[test]
fn each_write_gives_its_row_and_is_read_back_at_once_and_after_a_restart() {
    run(async {
        let db = Embedded::master(|node| node).await;
        assert_eq!(db.insert(SPIDERS, &spider(1)).await.unwrap().row().unwrap(), Some(spider(1)));
        assert_eq!(db.get(BY_NAME, "spider 1").unwrap(), Some(spider(1)));
        let update = Update::new().subtract("legs", 1).splice(1, 0, 5, "kind").or(-1, 16);
        let changed = Spider { legs: 23, genus: "kind 1".into(), ..spider(1) };
        assert_eq!(
            db.update(BY_NAME, "spider 1", update).await.unwrap().row().unwrap(),
            Some(changed.clone())
        );
        assert_eq!(db.update(SPIDERS, 9, Update::new()).await.unwrap().row().unwrap(), None);
        for _ in 0..3 {
            db.upsert(SPIDERS, &spider(2), Update::new().add("legs", 1)).await.unwrap();
        }
        db.replace(SPIDERS, &spider(3)).await.unwrap();
        let deleted = db.delete(SPIDERS, 3).await.unwrap();
        assert_eq!(
            (deleted.row().unwrap(), deleted.position()),
            (Some(spider(3)), &db.position().unwrap())
        );

        let db = db.restart(|node| node).await;
        db.ready().await.unwrap();
        assert_eq!(db.select(SPIDERS).unwrap(), [changed, Spider { legs: 10, ..spider(2) }]);
    });
}

#[test]
fn errors_can_be_told_apart() {
    run(async {
        let db = Embedded::master(|node| node.option("memtx_max_tuple_size", 1000)).await;
        fill(&db, 0..2).await;
        let duplicate = db.insert(SPIDERS, &Spider { id: 7, ..spider(1) }).await.unwrap_err();
        assert_eq!((duplicate.kind(), duplicate.code()), (ErrorKind::DuplicateKey, 3));
        assert_eq!(kind(db.get(Space::<Spider>::new("ants"), 1)), ErrorKind::NoSuchSpace);
        assert_eq!(kind(db.delete(SPIDERS.index("age"), 1).await), ErrorKind::NoSuchIndex);
        assert_eq!(kind(db.get(SPIDERS, "one")), ErrorKind::Invalid);
        assert_eq!(kind(db.get(BY_GENUS, ("genus 0", 0))), ErrorKind::Invalid);
        assert_eq!(kind(db.select(SPIDERS.range((1, 2)..))), ErrorKind::Invalid);
        assert_eq!(kind(db.insert(Space::new("spiders"), &(5, 6)).await), ErrorKind::Invalid);
        assert_eq!(
            kind(db.update(SPIDERS, 1, Update::new().add("wings", 1)).await),
            ErrorKind::Invalid
        );
        assert_eq!(kind(db.insert(Space::new("spiders"), &5).await), ErrorKind::Encoding);
        assert_eq!(kind(db.get(Space::<(u64, u64)>::new("spiders"), 1)), ErrorKind::Encoding);
        assert_eq!(kind(db.insert(NOTES, &(1, "x".repeat(2000))).await), ErrorKind::Limit);
        assert_eq!(kind(db.configure("read_onyl", true).await), ErrorKind::Invalid);
        db.configure("read_only", true).await.unwrap();
        assert_eq!(kind(db.delete(SPIDERS, 1).await), ErrorKind::ReadOnly);

        let (handle, view) = (db.node.handle(), db.view().unwrap());
        db.node.stop().await.unwrap();
        assert_eq!(kind(handle.get(SPIDERS, 1)), ErrorKind::Stopped);
        assert_eq!(kind(handle.delete(SPIDERS, 1).await), ErrorKind::Stopped);
        assert_eq!(kind(handle.writable().await), ErrorKind::Stopped);
        assert_eq!(kind(handle.checkpoint().await), ErrorKind::Stopped);
        assert_eq!(view.count(SPIDERS).unwrap(), 2, "a view outlives its node");
    });
}

/// Checks `select` on a database that [`fill`] has given the even ids below 1200.
pub async fn check_ranges(select: impl AsyncFn(lycosa::Query<'static, Spider>) -> Vec<Spider>) {
    let (mut random, all) =
        (fastrand::Rng::with_seed(5), Vec::from_iter((0..600).map(|id| spider(2 * id))));
    for _ in 0..150 {
        let mut bound = |limit| match (random.u8(0..5), random.u64(0..limit)) {
            (0, _) => Bound::Unbounded,
            (1 | 2, key) => Bound::Included(key),
            (_, key) => Bound::Excluded(key),
        };
        let (ids, genera) = ((bound(1210), bound(1210)), (bound(4), bound(4)));
        let names = (
            genera.0.map(|genus| format!("genus {genus}")),
            genera.1.map(|genus| format!("genus {genus}")),
        );
        let by_id = all.iter().filter(|row| std::ops::RangeBounds::contains(&ids, &row.id));
        let mut by_genus: Vec<_> =
            all.iter().filter(|row| std::ops::RangeBounds::contains(&names, &row.genus)).collect();
        by_genus.sort_by_key(|row| &row.genus);
        for (query, mut expected) in [
            (SPIDERS.range(ids), by_id.collect()),
            (BY_GENUS.range::<String>(names.clone()), by_genus),
        ] {
            let (is_reversed, limit) = (random.bool(), [0, 1, 200, usize::MAX][random.usize(0..4)]);
            if is_reversed {
                expected.reverse();
            }
            let query = if is_reversed { query.rev() } else { query }.limit(limit);
            assert!(
                select(query).await.iter().eq(expected.into_iter().take(limit)),
                "{ids:?} {genera:?} {is_reversed} {limit}"
            );
        }
    }
    assert_eq!(select(BY_GENUS.matching("genus 1").rev().limit(1)).await, [spider(1198)]);
    assert_eq!(
        select(BY_GENUS.range(("genus 2", 2)..("genus 2", 14))).await,
        [spider(2), spider(8)]
    );
}

#[test]
fn a_range_on_any_index_matches_a_filter_from_either_end() {
    run(async {
        let db = Embedded::master(|node| node.in_memory()).await;
        db.transaction(|transaction| {
            (0..600).try_for_each(|id| transaction.insert(SPIDERS, &spider(2 * id)).map(drop))
        })
        .await
        .unwrap();
        check_ranges(async |query| {
            let rows = db.select(query.clone()).unwrap();
            assert_eq!(db.count(query).unwrap(), rows.len());
            rows
        })
        .await;
        assert_eq!(db.folder.path().read_dir().unwrap().count(), 0);
    });
}

#[test]
fn a_transaction_is_all_or_nothing_and_loses_no_update_among_many_threads() {
    #[derive(Debug, PartialEq, thiserror::Error)]
    #[error("too few legs")]
    struct TooFew(i64);

    let db = run(Embedded::master(|node| node));
    run(fill(&db, 0..2));
    let pass_a_leg = |transaction: &mut lycosa::Transaction| {
        let (giver, taker) =
            (transaction.get(SPIDERS, 0)?.unwrap(), transaction.get(SPIDERS, 1)?.unwrap());
        transaction.replace(SPIDERS, &Spider { legs: taker.legs + 1, ..taker })?;
        assert_eq!(kind(transaction.insert(SPIDERS, &giver)), ErrorKind::DuplicateKey);
        match giver.legs - 1 {
            legs @ -500.. => transaction.replace(SPIDERS, &Spider { legs, ..giver }).map(drop),
            legs => Err(Error::abort(TooFew(legs))),
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                run(futures_util::future::join_all((0..150).map(|_| db.transaction(pass_a_leg))))
            });
        }
    });
    run(async {
        let before = db.position().unwrap();
        assert_eq!(db.transaction(pass_a_leg).await.unwrap_err().cause(), Some(&TooFew(-501)));
        let panicking = db.transaction::<()>(|transaction| {
            transaction.truncate(SPIDERS)?;
            transaction.drop_space(NOTES)?;
            panic!("on purpose")
        });
        assert_has(
            panicking.await.unwrap_err().to_string(),
            "panicked, and was undone: on purpose",
        );
        assert_eq!(db.position().unwrap(), before);

        db.insert(NOTES, &(1, "later".into())).await.unwrap();
        let db = db.restart(|node| node).await;
        db.ready().await.unwrap();
        assert_eq!(
            Vec::from_iter(db.select(SPIDERS).unwrap().iter().map(|row| row.legs)),
            [-500, 516]
        );
    });
}

#[test]
fn a_mistake_in_the_builder_is_named_at_the_start() {
    let complaint = |builder: Builder| builder.in_memory().start().unwrap_err().to_string();
    assert_has(complaint(Node::builder().option("wal_mod", "fsync")), "did you mean 'wal_mode'");
    assert_has(complaint(Node::builder().replication(["3301"])), "needs replication_anon");
    assert_has(complaint(Node::builder().only(["notes"])), "needs replication_anon");
    assert_has(complaint(Node::builder().procedure("box.info", |_, ()| Ok(()))), "reserved");
}

use std::collections::BTreeMap;

use futures_util::FutureExt;
use serde_json::json;

use super::*;
use crate::proto::{Dml, InstanceUuid, ReplicaId, Timestamp, Write, msgpack};
use crate::sim::model::{ADMIN, CROSSED, lone_node};

type Rows = BTreeMap<u64, String>;

fn cut_of(rows: &Rows) -> Cut {
    let (mut database, origin) =
        (lone_node(false, InstanceUuid::default()), Ok(ReplicaId::new(1).unwrap()));
    for (key, note) in rows {
        let write = Write::Insert { tuple: msgpack::serialize(&json!([key, 0, 0, note])).into() };
        database
            .write(&Dml { space: CROSSED, write }, ADMIN, &origin, Timestamp::default())
            .unwrap();
    }
    database.settle();
    Cut::new(database)
}

#[test]
fn a_reconciliation_gives_each_key_that_differs_once_and_in_order() {
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (len, width) =
            (random.choice([0, 1, 70, 5000]).unwrap(), random.choice([1, 900]).unwrap());
        let mut rows =
            [(); 2].map(|()| Rows::from_iter((0..len).map(|key| (3 * key, "x".repeat(width)))));
        for _ in 0..random.choice([0, 1, 10, 3000]).unwrap() {
            let (side, key) = (&mut rows[random.usize(..2)], random.u64(..=3 * len));
            _ = if random.bool() { side.remove(&key) } else { side.insert(key, "changed".into()) };
        }
        let cuts = rows.each_ref().map(cut_of);
        let outlines = cuts.each_ref().map(Cut::outline);
        let mut comparison =
            Comparison { sides: cuts.map(|cut| Side::Local(cut.into())), outlines };
        let (mut search, mut found) =
            (comparison.spaces(&["crossed".into()]).unwrap()[0].differences(), Vec::new());
        while let Some(batch) = comparison.next(&mut search).now_or_never().unwrap().unwrap() {
            found.extend(batch.iter().map(|Difference { key, tuples, .. }| {
                let note = |it: &comparison::Array| {
                    msgpack::deserialize::<(u64, u8, u8, String)>(it.bytes()).unwrap().3
                };
                (
                    msgpack::deserialize::<(u64,)>(key.bytes()).unwrap().0,
                    tuples.each_ref().map(|it| it.as_ref().map(note)),
                )
            }));
        }
        let held =
            (0..=3 * len).map(|key| (key, rows.each_ref().map(|rows| rows.get(&key).cloned())));
        assert_eq!(found, Vec::from_iter(held.filter(|(_, [a, b])| a != b)), "seed {seed}");
    }
}

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};

use super::*;
use crate::proto::msgpack::Encoded;
use crate::proto::reply::{Reply, data_of};
use crate::proto::{
    Decision, Header, Kind, Lsn, ReplicasetUuid, Row, RowRef, Rows, Shape, SyncId, SynchroOp, Term,
    Version, msgpack,
};
use crate::proto::{Operations, Write};
use crate::storage::Dialect;
use crate::storage::{Evacuation, Loader, Quota, Writer};

const SPACE: SpaceId = SpaceId(512);

fn pack(value: &Json) -> Encoded<'static> {
    msgpack::serialize(value).into()
}

fn write(database: &mut Database, space: SpaceId, write: Write) -> Result<Option<Tuple>> {
    let writer = Writer { user: UserId::ADMIN, quota: Quota::UNLIMITED };
    database
        .write(&Dml { space, write }, writer, &Ok(ReplicaId::new(1).unwrap()), UNIX_EPOCH.into())
        .map(|answer| database.tuple(answer).cloned())
}

fn replace(database: &mut Database, space: SpaceId, tuple: Json) -> Result<Option<Tuple>> {
    write(database, space, Write::Replace { tuple: pack(&tuple) })
}

/// Tuples are `[id, group, tag]`. Index 1 is on the group; index 2, unique, on the tag.
fn database() -> Database {
    let instance = InstanceUuid::random();
    let mut database = Loader::bootstrap(ReplicasetUuid::random(), instance, None)
        .finish(instance, Vclock::default())
        .unwrap();
    replace(&mut database, system::SPACE, json!([SPACE, 1, "s", "memtx", 0, {}, []])).unwrap();
    for (id, is_unique) in [(0, true), (1, false), (2, true)] {
        let index =
            json!([SPACE, id, format!("i{id}"), "tree", {"unique": is_unique}, [[id, "unsigned"]]]);
        replace(&mut database, system::INDEX, index).unwrap();
    }
    database.settle();
    database
}

fn selection(space: SpaceId, index: u32, iterator: u64, key: Json) -> Select<'static> {
    Select {
        space,
        index: IndexId(index),
        iterator,
        key: pack(&key),
        offset: 0,
        limit: u64::MAX,
        after: None,
        fetches_position: false,
        shape: Shape::Tuples,
    }
}

fn read(
    database: &mut Database,
    visibility: Visibility,
    index: u32,
    iterator: u64,
    key: Json,
) -> Vec<[u64; 3]> {
    read_from(database, visibility, SPACE, index, iterator, key)
}

fn read_from<T: DeserializeOwned>(
    database: &mut Database,
    visibility: Visibility,
    space: SpaceId,
    index: u32,
    iterator: u64,
    key: Json,
) -> Vec<T> {
    let request = selection(space, index, iterator, key);
    let mut out = Vec::new();
    Reply { sync: SyncId(0), schema_version: 0 }
        .data(&mut out, |reply| database.select(UserId::ADMIN, &request, visibility, reply));
    let reply = Row::from_frame(Bytes::from(out).slice(5..)).unwrap().into_result().unwrap();
    msgpack::deserialize(data_of(&reply.body).unwrap()).unwrap()
}

type Model = BTreeMap<u64, [u64; 3]>;

fn assert_shows(database: &mut Database, visibility: Visibility, model: &Model, key: u64) {
    for index in 0..3 {
        let mut tuples: Vec<_> = model.values().copied().collect();
        tuples.sort_by_key(|tuple| (tuple[index], tuple[0]));
        let such_that = |keep: fn(&u64, &u64) -> bool| {
            tuples.iter().copied().filter(move |tuple| keep(&tuple[index], &key))
        };
        let mut read = |iterator| read(database, visibility, index as u32, iterator, json!([key]));
        assert_eq!(read(0), such_that(u64::eq).collect::<Vec<_>>());
        assert_eq!(read(6), such_that(u64::gt).collect::<Vec<_>>());
        assert_eq!(read(4), such_that(u64::le).rev().collect::<Vec<_>>());
    }
}

/// Whatever a run of lookups answers is what each SELECT alone would.
fn assert_looks_up(database: &mut Database, model: &Model, random: &mut fastrand::Rng) {
    let keys = [(); 16].map(|()| (2 * random.usize(..2), random.u64(0..12)));
    let requests = keys.map(|(index, key)| selection(SPACE, index as u32, 0, json!([key])));
    let is_settled = !database.has_pending();
    let found = database.get_each(UserId::ADMIN, requests.iter());
    assert!(!is_settled || found.len() == keys.len());
    for (tuple, (index, key)) in found.into_iter().zip(keys) {
        let tuple = tuple.map(|it| msgpack::deserialize::<[u64; 3]>(it.bytes()).unwrap());
        assert_eq!(tuple.as_ref(), model.values().find(|it| it[index] == key));
    }
}

fn assert_mirrors(shown: &crate::storage::Committed, model: &Model) {
    for (field, index) in shown.space("s").unwrap().indexes().iter().enumerate() {
        let tuples = index.tuples().map(|it| msgpack::deserialize::<[u64; 3]>(it.bytes()).unwrap());
        assert!(tuples.eq(model.values().copied().sorted_by_key(|it| (it[field], it[0]))));
    }
}

#[test]
fn readers_see_exactly_what_has_committed_through_any_mix_of_writes_commits_and_rollbacks() {
    for seed in 0..60 {
        // With the simulator's limits, a queue of a few changes is a long one.
        crate::planted::IS_SIMULATED.set(seed >= 30);
        let (mut database, mut random) = (database(), fastrand::Rng::with_seed(seed));
        let empty_memory = database.memory();
        let (mut latest, mut committed, mut marks) = (Model::new(), Model::new(), VecDeque::new());
        let mut views = Vec::new();
        for truncations in 0..400 {
            let tuple = [random.u64(0..12), random.u64(0..4), random.u64(0..30)];
            match random.u32(0..100) {
                0..45 => {
                    let is_taken =
                        latest.values().any(|other| other[2] == tuple[2] && other[0] != tuple[0]);
                    assert_eq!(
                        replace(&mut database, SPACE, json!(tuple)).is_err(),
                        is_taken,
                        "seed {seed}"
                    );
                    latest.extend((!is_taken).then_some((tuple[0], tuple)));
                }
                45..60 => {
                    let delete =
                        Write::Delete { index: IndexId::PRIMARY, key: pack(&json!([tuple[0]])) };
                    assert_eq!(
                        write(&mut database, SPACE, delete).unwrap().is_some(),
                        latest.remove(&tuple[0]).is_some()
                    );
                }
                60..78 => {
                    // A mark without a cut is like a part of a batch that a quorum confirms.
                    if random.bool() {
                        database.cut();
                    }
                    marks.push_back((database.mark(), latest.clone()))
                }
                78..96 => marks.pop_front().into_iter().for_each(|(mark, model)| {
                    database.commit(mark);
                    committed = model;
                }),
                96..98 => {
                    database.roll_back();
                    (latest, marks) = (committed.clone(), VecDeque::new());
                }
                _ => {
                    replace(&mut database, system::TRUNCATE, json!([SPACE, truncations])).unwrap();
                    latest.clear();
                }
            }
            match (random.u32(0..100), views.last()) {
                (0..10, None) => views.push((database.open_mirror(), committed.clone())),
                (_, None) => {}
                (0, _) => {
                    database.close_mirror();
                    views.clear();
                }
                (1..3, _) => database.forget_cuts(),
                (_, Some((shown, _))) => {
                    let next = database.mirrored(Some(shown));
                    assert_mirrors(next.as_ref().unwrap_or(shown), &committed);
                    if let Some(next) = next {
                        views.retain(|_| random.bool());
                        database.settle_mirror(next.epoch);
                        views.push((next, committed.clone()));
                    }
                    views.iter().for_each(|(view, model)| assert_mirrors(view, model));
                }
            }
            if random.u32(0..10) == 0 {
                let mut copy = database.fork(Visibility::Committed);
                assert_shows(&mut copy, Visibility::Latest, &committed, random.u64(0..8));
            }
            // Not after every step: shadows must also be right when they lag behind.
            if random.bool() {
                assert_shows(&mut database, Visibility::Committed, &committed, random.u64(0..8));
                assert_shows(&mut database, Visibility::Latest, &latest, random.u64(0..8));
                assert_looks_up(&mut database, &committed, &mut random);
            }
        }
        // Each tuple here takes 16 bytes, and each of its index entries 22.
        let counter = database.catalog.tuples(system::TRUNCATE).count() * (16 + 22);
        assert_eq!(
            database.memory() - empty_memory - counter,
            latest.len() * (16 + 3 * 22),
            "seed {seed}"
        );
    }
}

#[test]
fn compaction_changes_nothing_that_a_reader_a_mirror_or_a_rollback_sees() {
    let (mut database, mut model) = (database(), Model::new());
    let mut shown = database.open_mirror();
    let put = |database: &mut Database, tuple: [u64; 3]| {
        replace(database, SPACE, json!(tuple)).unwrap();
        (tuple[0], tuple)
    };
    model.extend((0..40_000).map(|id| put(&mut database, [id, id % 4, id])));
    for (id, _) in model.extract_if(.., |id, _| id % 10 != 0) {
        let delete = Write::Delete { index: IndexId::PRIMARY, key: pack(&json!([id])) };
        write(&mut database, SPACE, delete).unwrap();
    }
    database.settle();
    database.take_committed();
    let (memory, mut latest) = (database.memory(), model.clone());
    latest.extend((0..40_000).step_by(100).map(|id| put(&mut database, [id, 5, id])));

    let mut compaction = database.begin_compaction(Evacuation::begin().unwrap().into());
    let mut moved = 0;
    while !compaction.is_done() {
        moved += database.compact(&mut compaction, &|| false).len();
        shown = database.mirrored(Some(&shown)).unwrap_or(shown);
        database.settle_mirror(shown.epoch);
    }
    assert_mirrors(&shown, &model);
    // The mirror keeps no old copy alive while it waits for the pending changes.
    let identities = |space: &Space| BTreeSet::from_iter(space.tuples().map(Tuple::identity));
    let own = identities(database.latest_space("s").unwrap());
    assert_eq!(identities(shown.space("s").unwrap()).difference(&own).count(), 400);
    assert!(moved > 1000, "{moved}");
    assert_shows(&mut database, Visibility::Committed, &model, 2);
    assert_shows(&mut database, Visibility::Latest, &latest, 2);
    database.roll_back();
    assert_shows(&mut database, Visibility::Latest, &model, 2);
    assert!(database.memory().abs_diff(memory) < memory / 10);
    let shown = database.mirrored(Some(&shown)).unwrap();
    let (shown, own) = (shown.space("s").unwrap(), database.latest_space("s").unwrap());
    for (shown, own) in shown.indexes().iter().zip(own.indexes()) {
        assert!(shown.tuples().map(Tuple::identity).eq(own.tuples().map(Tuple::identity)));
    }
}

#[test]
fn a_connection_may_drop_its_transaction_while_the_store_looks_at_that() {
    let (database, pool) = (database(), TransactionMemory::default());
    let mut transaction = Transaction::new(pool.clone(), usize::MAX);
    let request = selection(SPACE, 0, 0, json!([]));
    let read = |out: &mut Data| {
        transaction.select(&database, Visibility::Committed, UserId::ADMIN, &request, out)
    };
    Data::collect(read).unwrap();
    assert!(pool.size() > 0);
    let transaction = std::cell::Cell::new(Some(transaction));
    assert!(!pool.abort_first(|_| transaction.take().is_none()));
    assert_eq!(pool.size(), 0);
}

/// Inserts from origin 2, starting at `first_lsn`.
fn transaction(first_lsn: u64, tuples: &[[u64; 3]]) -> Rows {
    let mut rows = Rows::default();
    for (offset, tuple) in tuples.iter().enumerate() {
        let (mut body, lsn) = (Vec::new(), Lsn(first_lsn + offset as u64));
        Dml::encode_tuple_body(SPACE, &msgpack::serialize(tuple), &mut body);
        let mut header =
            Header { origin: ReplicaId::new(2).unwrap(), lsn, ..Header::of(Kind::INSERT) };
        header.place_in_transaction(
            Lsn(first_lsn),
            Lsn(first_lsn + tuples.len() as u64 - 1),
            &Header::default(),
        );
        rows.push(RowRef { header: &header, body: &body });
    }
    rows
}

fn logged(database: &mut Database) -> Vec<(Kind, u64, Option<u64>)> {
    let rows = Rows::of_block(database.take_rows()).unwrap();
    rows.iter()
        .map(|RowRef { header, .. }| (header.kind, header.lsn.0, header.tsn_offset))
        .collect()
}

#[test]
fn a_replicated_transaction_applies_whole_or_not_at_all() {
    let (mut database, conflicting) = (database(), transaction(1, &[[1, 0, 1], [1, 0, 2]]));
    let (vclock, memory) = (database.vclock(Visibility::Latest).clone(), database.memory());
    assert_eq!(
        database.replicate(&conflicting, Dialect::OURS.into()).unwrap_err().code,
        Code::TUPLE_FOUND
    );
    assert_shows(&mut database, Visibility::Latest, &Model::new(), 1);
    assert_eq!((database.vclock(Visibility::Latest), database.memory()), (&vclock, memory));
    assert_eq!(logged(&mut database), []);

    database
        .replicate(
            &conflicting,
            Arrival {
                on_conflict: OnConflict { skips: true, resolver: None },
                ..Dialect::OURS.into()
            },
        )
        .unwrap();
    assert_eq!(logged(&mut database), [(Kind::INSERT, 1, Some(0)), (Kind::NOP, 2, Some(1))]);
}

#[test]
fn known_rows_are_dropped_and_a_hole_is_refused() {
    let mut database = database();
    let mut replicate = |first_lsn, tuples: &[_]| {
        database.replicate(&transaction(first_lsn, tuples), Dialect::OURS.into())
    };
    replicate(1, &[[1, 0, 1]]).unwrap();
    replicate(1, &[[1, 0, 1]]).unwrap();
    replicate(1, &[[1, 0, 1], [2, 0, 2]]).unwrap();
    assert_eq!(replicate(4, &[[4, 0, 4]]).unwrap_err().code, Code::XLOG_GAP);
    assert_eq!(logged(&mut database), [(Kind::INSERT, 1, None), (Kind::INSERT, 2, None)]);
}

#[test]
fn an_update_that_the_releases_disagree_on_is_logged_as_its_result() {
    let mut database = database();
    replace(&mut database, SPACE, json!([1, 0, 0])).unwrap();
    for list in [json!([["+", 1, 1]]), json!([["+", 1, 1], ["+", 1, 1]]), json!([["=", 9, 1]])] {
        let operations = Operations { list: pack(&list), index_base: 0 };
        write(
            &mut database,
            SPACE,
            Write::Update { index: IndexId::PRIMARY, key: pack(&json!([1])), operations },
        )
        .unwrap();
    }
    let kinds: Vec<_> = logged(&mut database).into_iter().map(|(kind, ..)| kind).collect();
    assert_eq!(kinds, [Kind::REPLACE, Kind::UPDATE, Kind::REPLACE, Kind::REPLACE]);
}

#[test]
fn a_multikey_index_whose_first_part_is_a_plain_number_goes_by_that_part_too() {
    let mut database = database();
    let parts =
        json!([{"field": 1, "type": "unsigned"}, {"field": 3, "type": "unsigned", "path": "[*]"}]);
    replace(&mut database, system::INDEX, json!([SPACE, 3, "tags", "tree", {}, parts])).unwrap();
    for id in [2, 1, 3] {
        replace(&mut database, SPACE, json!([id, id, id, [7]])).unwrap();
    }
    let found: Vec<Json> = read_from(&mut database, Visibility::Latest, SPACE, 3, 5, json!([2]));
    assert_eq!(found, [json!([2, 2, 2, [7]]), json!([3, 3, 3, [7]])]);
}

/// Applies the next row of origin 2.
fn receive(database: &mut Database, release: Version, write: Write) {
    let (dml, origin) = (Dml { space: SPACE, write }, ReplicaId::new(2).unwrap());
    let lsn = Lsn(database.vclock(Visibility::Latest).get(origin).0 + 1);
    let (mut rows, mut body) = (Rows::default(), Vec::new());
    dml.encode_body(&mut body);
    rows.push(RowRef { header: &Header { origin, lsn, ..Header::of(dml.kind()) }, body: &body });
    database.replicate(&rows, Dialect::from(release).into()).unwrap();
}

#[test]
fn an_upsert_is_run_by_the_rules_of_the_release_that_logged_it() {
    // The tuple is [1, 1, 1, 100, x'61'], and the results are its last fields.
    let tuple = || Encoded::from(b"\x95\x01\x01\x01\x64\xc4\x01a".to_vec());
    let cases: [(_, _, [&[u8]; 2]); 3] = [
        (json!([["=", 6, 1]]), (2, 8, 1), [b"\x64\xc4\x01a", b"\x64\xc4\x01a\xc0\x01"]),
        (json!([["+", 3, 7], ["+", 3, 3]]), (3, 0, 0), [b"\x6b\xc4\x01a", b"\x6e\xc4\x01a"]),
        (json!([[":", 4, 0, 1, "b"]]), (3, 2, 0), [b"\x64\xc4\x01a", b"\x64\xc4\x01b"]),
    ];
    for (list, since, results) in cases {
        for release in [(2, 7, 3), (2, 8, 1), (2, 11, 9), (3, 0, 0), (3, 1, 2), (3, 2, 0)] {
            let mut database = database();
            write(&mut database, SPACE, Write::Replace { tuple: tuple() }).unwrap();
            let operations = Operations { list: pack(&list), index_base: 0 };
            let upsert = Write::Upsert { tuple: tuple(), operations };
            receive(&mut database, Version::new(release.0, release.1, release.2), upsert);
            let found = database.catalog.tuples(SPACE).next().unwrap();
            assert_eq!(&found.bytes()[4..], results[usize::from(release >= since)], "{release:?}");
        }
    }
}

#[test]
fn a_tarantools_row_displaces_no_tuple_whose_key_may_be_another_one_to_it() {
    let mut database = database();
    let words = SpaceId(600);
    replace(&mut database, system::SPACE, json!([words, 1, "w", "memtx", 0, {}, []])).unwrap();
    let part = json!({"field": 0, "type": "string", "collation": 2});
    replace(&mut database, system::INDEX, json!([words, 0, "pk", "tree", {}, [part]])).unwrap();
    let mut outcomes = Vec::new();
    for (lsn, word) in (1..).zip(["да", "ДА", "д\u{1e030}"]) {
        let (mut rows, mut body) = (Rows::default(), Vec::new());
        Dml::encode_tuple_body(words, &msgpack::serialize(&[word]), &mut body);
        let (origin, lsn) = (ReplicaId::new(2).unwrap(), Lsn(lsn));
        rows.push(RowRef {
            header: &Header { origin, lsn, ..Header::of(Kind::REPLACE) },
            body: &body,
        });
        let dialect = Dialect::new(Version::OURS, crate::storage::Author::Tarantool);
        outcomes.push(database.replicate(&rows, dialect.into()).err().map(|error| error.code));
    }
    assert_eq!(outcomes, [None, None, Some(Code::UNSUPPORTED)]);
}

#[test]
fn a_delete_range_removes_the_keys_from_its_beginning_up_to_its_end() {
    for (begin, end, left) in [
        (json!([2]), json!([4]), vec![1, 4, 5]),
        (json!([]), json!([2]), vec![2, 3, 4, 5]),
        (json!([4]), json!([]), vec![1, 2, 3]),
        (json!([4]), json!([2]), vec![1, 2, 3, 4, 5]),
    ] {
        let mut database = database();
        (1..=5).for_each(|id| _ = replace(&mut database, SPACE, json!([id, 0, id])).unwrap());
        let write = Write::DeleteRange { begin: pack(&begin), end: pack(&end) };
        receive(&mut database, Version::new(3, 8, 0), write);
        let model = left.into_iter().map(|id| (id, [id, 0, id])).collect();
        assert_shows(&mut database, Visibility::Latest, &model, 0);
    }
}

/// The index is modelled by a `BTreeMap` from its key, then the primary key, to the tuple.
#[test]
fn a_multikey_nullable_descending_index_matches_a_btreemap_under_every_iterator() {
    type Key = (Reverse<Option<i64>>, String);

    let mut database = database();
    let space = SpaceId(513);
    replace(&mut database, system::SPACE, json!([space, 1, "m", "memtx", 0, {}, []])).unwrap();
    let parts = json!([
        {"field": 1, "type": "integer", "path": "n", "is_nullable": true, "sort_order": "desc"},
        {"field": 2, "type": "string", "path": "[*]"},
    ]);
    replace(&mut database, system::INDEX, json!([space, 0, "pk", "hash", {}, [[0, "unsigned"]]]))
        .unwrap();
    replace(&mut database, system::INDEX, json!([space, 1, "m", "tree", {"unique": false}, parts]))
        .unwrap();

    let (mut model, mut random) =
        (BTreeMap::<(Key, u64), Json>::new(), fastrand::Rng::with_seed(3));
    let number =
        |random: &mut fastrand::Rng| Some(random.i64(-2..3)).filter(|_| random.u8(..) > 40);
    let word = |random: &mut fastrand::Rng| format!("eight by{}", random.u8(0..5));
    for _ in 0..1500 {
        let (id, n) = (random.u64(0..60), number(&mut random));
        let words: Vec<_> = (0..random.usize(0..4)).map(|_| word(&mut random)).collect();
        model.retain(|(_, holder), _| *holder != id);
        if random.u8(..) < 50 {
            write(
                &mut database,
                space,
                Write::Delete { index: IndexId::PRIMARY, key: pack(&json!([id])) },
            )
            .unwrap();
        } else {
            let tuple = json!([id, {"n": n}, words]);
            model.extend(words.into_iter().map(|word| (((Reverse(n), word), id), tuple.clone())));
            replace(&mut database, space, tuple).unwrap();
        }

        let (sought, len, iterator) = (
            (Reverse(number(&mut random)), word(&mut random)),
            random.usize(1..3),
            random.u64(0..7),
        );
        let order = |key: &Key| if len == 1 { key.0.cmp(&sought.0) } else { key.cmp(&sought) };
        let matches = model.iter().filter(|((key, _), _)| match iterator {
            0 | 1 => order(key).is_eq(),
            3 => order(key).is_lt(),
            4 => order(key).is_le(),
            6 => order(key).is_gt(),
            _ => order(key).is_ge(),
        });
        let mut expected: Vec<_> = matches.map(|(_, tuple)| tuple.clone()).collect();
        if matches!(iterator, 1 | 3 | 4) {
            expected.reverse();
        }
        let key = if len == 1 { json!([sought.0.0]) } else { json!([sought.0.0, sought.1]) };
        assert_eq!(
            read_from::<Json>(&mut database, Visibility::Latest, space, 1, iterator, key),
            expected
        );
    }
}

const WORDS: SpaceId = SpaceId(513);

/// Also has a space whose only key is a string, so long that hints decide nothing.
fn database_with_words() -> Database {
    let mut database = database();
    replace(&mut database, system::SPACE, json!([WORDS, 1, "w", "memtx", 0, {}, []])).unwrap();
    replace(&mut database, system::INDEX, json!([WORDS, 0, "pk", "tree", {}, [[0, "string"]]]))
        .unwrap();
    database.settle();
    database
}

#[test]
fn a_log_gives_the_same_data_whether_its_rows_are_applied_in_turn_or_sorted() {
    for seed in 0..12 {
        let (mut written, mut recovered) = (database_with_words(), database_with_words());
        let (mut random, mut backlog) = (fastrand::Rng::with_seed(seed), Backlog::default());
        // The rarer the DELETEs, the longer the backlogs: the short ones are put, the long merged.
        let (deletes_in, mut deferred) = (20 << seed, 0);
        for offset in 0..300 {
            for _ in 0..random.u32(1..30) {
                let [id, group, tag] = [2000, 9, 9000].map(|limit| random.u64(0..limit));
                let (space, key, tuple) = match random.bool() {
                    true => (SPACE, json!([id]), pack(&json!([id, group, tag]))),
                    false => {
                        let word = format!("a long common prefix {id}");
                        (WORDS, json!([word]), pack(&json!([word, "x".repeat(tag as usize / 100)])))
                    }
                };
                let request = match random.u32(0..deletes_in) {
                    0 => Write::Delete { index: IndexId::PRIMARY, key: pack(&key) },
                    _ if random.bool() => Write::Insert { tuple },
                    _ => Write::Replace { tuple },
                };
                // One that meets a taken key is not logged.
                _ = write(&mut written, space, request);
            }
            let rows = Rows::of_block(written.take_rows()).unwrap();
            if recovered.defer((&rows.statements(), Dialect::OURS), offset, &mut backlog) {
                deferred += 1;
                continue;
            }
            recovered.flush(&mut backlog).unwrap();
            recovered.replay(&rows.statements(), Dialect::OURS, |_, error| Err(error)).unwrap();
            recovered.settle();
        }
        recovered.flush(&mut backlog).unwrap();
        assert!(deferred > 100, "seed {seed}");

        let [written, recovered] = [written, recovered].map(|mut database| {
            database.settle();
            let content = [(SPACE, 0), (SPACE, 1), (SPACE, 2), (WORDS, 0)].map(|(space, index)| {
                read_from::<Json>(&mut database, Visibility::Committed, space, index, 2, json!([]))
            });
            // The indexes may differ in size, since sorting leaves their nodes fuller.
            assert_eq!(database.memory(), database.spaces().map(Space::memory).sum::<usize>());
            let tuple_memory: usize = database.spaces().map(|space| space.content().1).sum();
            (database.vclock(Visibility::Committed).clone(), tuple_memory, content)
        });
        assert!(written == recovered, "seed {seed}");
    }
}

#[test]
fn a_sorted_row_whose_key_is_taken_is_traced_to_its_block() {
    // With no residents the backlog is merged, and with many it is put row by row.
    for residents in [0, 100] {
        for (third, blamed) in [([2, 0, 9], 20), ([3, 0, 2], if residents == 0 { 30 } else { 20 })]
        {
            let (mut database, mut backlog) = (database(), Backlog::default());
            (100..100 + residents)
                .for_each(|id| _ = replace(&mut database, SPACE, json!([id, 0, id])).unwrap());
            database.settle();
            for (lsn, tuple) in (1..).zip([[2, 0, 2], third, [4, 0, 4]]) {
                let rows = transaction(lsn, &[tuple]);
                assert!(database.defer(
                    (&rows.statements(), Dialect::OURS),
                    10 * lsn,
                    &mut backlog
                ));
            }
            let (offset, error) = database.flush(&mut backlog).unwrap_err();
            assert_eq!((offset, error.code), (blamed, Code::TUPLE_FOUND), "{residents} {third:?}");
        }
    }
}

#[test]
fn a_backlog_grows_while_its_rows_are_new_and_stays_small_while_they_overwrite() {
    let lengths = |distinct_keys: usize| {
        let (mut written, mut recovered) = (database_with_words(), database_with_words());
        let (mut backlog, mut lengths) = (Backlog::default(), vec![0]);
        for row in 0..300 {
            let tuple = json!([(row % distinct_keys).to_string(), "x".repeat(100_000)]);
            replace(&mut written, WORDS, tuple).unwrap();
            let rows = Rows::of_block(written.take_rows()).unwrap();
            assert!(recovered.defer((&rows.statements(), Dialect::OURS), 0, &mut backlog));
            *lengths.last_mut().unwrap() += 1;
            if backlog.is_full() {
                recovered.flush(&mut backlog).unwrap();
                lengths.push(0);
            }
        }
        lengths
    };
    assert_eq!(lengths(300), [41, 83, 166, 10]);
    assert_eq!(lengths(10), [41, 41, 41, 41, 41, 41, 41, 13]);
}

#[test]
fn readers_see_what_is_confirmed_and_written_and_so_do_a_follower_and_a_recovery() {
    let (own, now) = (ReplicaId::new(1).unwrap(), UNIX_EPOCH.into());
    for seed in 0..30 {
        let (mut database, mut random) = (database(), fastrand::Rng::with_seed(seed));
        let (mut follower, mut recovered) =
            (database.fork(Visibility::Latest), database.fork(Visibility::Latest));
        let promote = Decision::new(SynchroOp::Promote(Term(2)), ReplicaId::LOCAL, Lsn(0));
        database.write_decision(&promote, own, now);
        let synchronous = json!([SPACE, 1, "s", "memtx", 0, {"is_sync": true}, []]);
        replace(&mut database, system::SPACE, synchronous).unwrap();
        let mut log = database.take_rows();
        database.settle();
        // What is confirmed, and the data after each undecided transaction.
        let mut latest = (Model::new(), Vec::<(Lsn, Model)>::new());
        let (mut written, mut unwritten) = (latest.clone(), VecDeque::new());
        for _ in 0..300 {
            let (confirmed, queue) = &mut latest;
            let chosen = (!queue.is_empty()).then(|| random.usize(..queue.len()));
            let is_open = !database.limbo().is_undoing();
            match (random.u32(0..100), chosen.filter(|_| is_open)) {
                (0..35, _) if is_open => {
                    let (id, mut model) = (
                        random.u64(0..8),
                        queue.last().map_or(&*confirmed, |last| &last.1).clone(),
                    );
                    model.insert(id, [id, random.u64(0..4), id]);
                    match random.u8(0..12) {
                        0 => {
                            write(
                                &mut database,
                                system::TRUNCATE,
                                Database::truncation(SPACE).write,
                            )
                            .unwrap();
                            model.clear();
                        }
                        _ => _ = replace(&mut database, SPACE, json!(model[&id])).unwrap(),
                    }
                    queue.push((database.vclock(Visibility::Latest).get(own), model));
                }
                (35..47, Some(at)) => {
                    database.write_decision(
                        &Decision::new(SynchroOp::Confirm, own, queue[at].0),
                        own,
                        now,
                    );
                    *confirmed = queue.drain(..=at).next_back().unwrap().1;
                }
                (47..52, Some(at)) => {
                    database.write_decision(
                        &Decision::new(SynchroOp::Rollback, own, queue[at].0),
                        own,
                        now,
                    );
                    queue.truncate(at);
                }
                (52..72, _) => {
                    unwritten.push_back((database.take_rows(), database.mark(), latest.clone()))
                }
                (72..96, _) => unwritten.pop_front().into_iter().for_each(|(rows, mark, model)| {
                    database.commit(mark);
                    log.extend(rows);
                    written = model;
                }),
                (96.., _) => {
                    database.roll_back();
                    (latest, unwritten) = (written.clone(), VecDeque::new());
                }
                _ => {}
            }
            if unwritten.is_empty() && database.journal.len() == 0 {
                database.apply_decision();
            }
            assert_shows(&mut database, Visibility::Committed, &written.0, random.u64(0..8));
        }
        let rows = Rows::of_block(log).unwrap();
        recovered.replay(&rows.statements(), Dialect::OURS, |_, error| Err(error)).unwrap();
        recovered.settle();
        loop {
            let progress = follower.replicate(&rows, Dialect::OURS.into()).unwrap();
            follower.settle();
            follower.apply_decision();
            if progress == Progress::Done {
                break;
            }
        }
        for mut copy in [recovered, follower] {
            assert_shows(&mut copy, Visibility::Committed, &written.0, 3);
            assert_shows(
                &mut copy,
                Visibility::Latest,
                written.1.last().map_or(&written.0, |last| &last.1),
                3,
            );
        }
    }
}

#[test]
fn the_rights_that_follow_each_change_are_those_that_a_fresh_start_reads() {
    use crate::storage::schema::Object;
    let (users, roles) = ([32, 33], [34, 35, 36]);
    let (mut database, mut random) = (database(), fastrand::Rng::with_seed(1));
    for (id, kind) in users.map(|id| (id, "user")).into_iter().chain(roles.map(|id| (id, "role"))) {
        replace(&mut database, system::USER, json!([id, 1, format!("u{id}"), kind, {}, [], 0]))
            .unwrap();
    }
    let holders = [0].into_iter().chain(users).chain(roles).collect::<Vec<u32>>();
    let rights = |access: &Access| {
        let objects =
            [Object::Universe, Object::Space(Some(SPACE)), Object::Role(Some(UserId(34)))];
        let of = |id: &u32| {
            let id = UserId(*id);
            (objects.map(|it| access.privileges(id, it)), access.check_call(id, "f").is_ok())
        };
        (
            Vec::from_iter(holders.iter().map(of)),
            access.is_open_to_guest(),
            objects.map(|it| access.has_grants(it)),
        )
    };
    let mut seen = Vec::new();
    for _ in 0..1000 {
        let role = random.choice(roles).unwrap();
        let objects = [
            ("universe", json!(0)),
            ("space", json!(SPACE)),
            ("space", json!("")),
            ("lua_call", json!("f")),
            ("role", json!(role)),
        ];
        let ((kind, id), holder) =
            (random.choice(objects).unwrap(), random.choice(&holders).unwrap());
        let delete =
            Write::Delete { index: IndexId::PRIMARY, key: pack(&json!([holder, kind, id])) };
        match random.u32(0..10) {
            0..4 => {
                _ = replace(
                    &mut database,
                    system::PRIV,
                    json!([1, holder, kind, id, random.u32(1..32)]),
                )
            }
            4..8 => _ = write(&mut database, system::PRIV, delete).unwrap(),
            8 => database.commit(database.mark()),
            _ => database.roll_back(),
        }
        let fresh =
            Registry::read(&database.catalog, database.instance, &Access::default()).unwrap();
        seen.push(rights(&fresh.access));
        assert_eq!(Some(&rights(database.access(Visibility::Latest))), seen.last());
    }
    seen.dedup();
    assert!(seen.len() > 100);
}

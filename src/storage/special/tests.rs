//! BITSET and RTREE indexes against a plain search, while chunks split, join and are copied.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use serde_json::{Value, json};

use super::*;
use crate::proto::msgpack::{self, Token};

type Model<T> = BTreeMap<u64, (T, Tuple)>;

fn tuple(value: &Value) -> Tuple {
    Tuple::new(&msgpack::serialize(value))
}

fn index(kind: &str, options: Value, part: &str) -> SpecialIndex {
    let space = SpaceDef::parse(&tuple(&json!([512, 1, "s", "memtx", 0, {}, []]))).unwrap();
    let def = |row| Arc::new(IndexDef::parse(&tuple(&row), &space, |_| None).unwrap());
    let primary = Index::empty(def(json!([512, 0, "pk", "tree", {}, [[0, "unsigned"]]])), &[]);
    SpecialIndex::empty(def(json!([512, 1, "i", kind, options, [[1, part]]])), &space, &primary)
}

fn ids<'a>(tuples: impl Iterator<Item = &'a Tuple>) -> Vec<u64> {
    tuples.map(|it| if let Token::Uint(id) = it.field(0) { id } else { panic!() }).collect()
}

/// `check` also gets copies that later writes must not have reached.
fn churn<T: Clone + serde::Serialize>(
    mut index: SpecialIndex,
    value: impl Fn(&mut Rng) -> T,
    check: impl Fn(&SpecialIndex, &Model<T>, &mut Rng),
) {
    let (mut random, mut model) = (Rng::with_seed(7), Model::new());
    let mut copy = (index.clone(), model.clone());
    for round in 0..40 {
        for _ in 0..60 {
            let id = random.u64(..200);
            let old = model.remove(&id).map(|(_, tuple)| tuple);
            if random.u8(..10) < [9, 5, 1, 0][round / 5 % 4] {
                let value = value(&mut random);
                model.insert(id, (value.clone(), Tuple::new(&msgpack::serialize(&(id, value)))));
            }
            index.exchange(old.as_ref(), model.get(&id).map(|(_, tuple)| tuple));
        }
        if round % 7 == 6 {
            index.fill(model.values().map(|(_, tuple)| tuple)).unwrap();
        }
        for (index, model) in [(&index, &model), (&copy.0, &copy.1)] {
            (0..10).for_each(|_| check(index, model, &mut random));
        }
        copy = (index.clone(), model.clone());
    }
}

#[test]
fn a_bitset_finds_what_a_test_of_each_value_does() {
    // Some values differ only past the bytes that have bitmaps.
    let text = |random: &mut Rng| {
        let head = ["", "a", "b", &"p".repeat(33)][random.usize(..4)].to_owned();
        head + ["", "\u{1}", "\u{2}", "\u{3}"][random.usize(..4)]
    };
    churn(index("bitset", json!({"unique": false}), "string"), text, |index, model, random| {
        let Content::Bitset(index) = &index.content else { panic!() };
        let key = text(random);
        for test in [BitTest::Equal, BitTest::AllSet, BitTest::AnySet, BitTest::NoneSet] {
            let holds = |value: &str| {
                let bit = |text: &str, at: usize| {
                    text.as_bytes().get(at / 8).is_some_and(|it| it >> (at % 8) & 1 == 1)
                };
                let mut set = (0..8 * key.len()).filter(|at| bit(&key, *at));
                match test {
                    BitTest::Equal => (0..8 * key.len()).all(|at| bit(&key, at) == bit(value, at)),
                    BitTest::AllSet => !key.is_empty() && set.all(|at| bit(value, at)),
                    BitTest::AnySet => set.any(|at| bit(value, at)),
                    BitTest::NoneSet => !set.any(|at| bit(value, at)),
                }
            };
            let after = tuple(&json!([random.u64(..50), ""]));
            let first = ids([&after].into_iter())[0] + 1;
            let expected = model.range(first..).filter(|(_, (value, _))| holds(value));
            let query = BitQuery::new(test, Token::Str(key.as_bytes()));
            assert_eq!(
                ids(index.matching(&query, Some(&after))),
                Vec::from_iter(expected.map(|it| *it.0))
            );
        }
    });
}

#[test]
fn an_rtree_finds_what_a_test_of_each_box_does() {
    for (dimension, distance) in [(1, "euclid"), (2, "euclid"), (3, "manhattan"), (5, "euclid")] {
        let corners = |random: &mut Rng| {
            let coordinate = |random: &mut Rng| match random.u8(..40) {
                0 => 1e120,
                1 => f64::NEG_INFINITY,
                _ => random.i8(-4..5).into(),
            };
            Vec::from_iter((0..dimension << random.u8(..2)).map(|_| coordinate(random)))
        };
        let sides = |it: &[f64]| {
            let other = &it[it.len() - dimension..];
            Vec::from_iter((0..dimension).map(|at| (it[at].min(other[at]), it[at].max(other[at]))))
        };
        let options = json!({"unique": false, "dimension": dimension, "distance": distance});
        churn(index("rtree", options, "array"), corners, |index, model, random| {
            let Content::Rtree(index) = &index.content else { panic!() };
            let key = corners(random);
            let (rect, key) = (index.key(&msgpack::serialize(&key)).unwrap(), sides(&key));
            let pairs = |value: &[f64]| sides(value).into_iter().zip(key.clone());
            type Test = fn(((f64, f64), (f64, f64))) -> bool;
            let tests: [(_, Test); 3] = [
                (Relation::Overlaps, |(own, key)| own.0.max(key.0) <= own.1.min(key.1)),
                (Relation::Contains, |(own, key)| (own.0.min(key.0), own.1.max(key.1)) == own),
                (Relation::Within, |(own, key)| (own.0.min(key.0), own.1.max(key.1)) == key),
            ];
            for (relation, test) in tests {
                let found = Vec::from_iter(index.matching((relation, &rect), None));
                if let Some((first, rest)) = found.split_first() {
                    assert_eq!(
                        ids(index.matching((relation, &rect), Some(first))),
                        ids(rest.iter().copied())
                    );
                }
                let mut found = ids(found.into_iter());
                found.sort();
                let expected = model.iter().filter(|(_, (value, _))| pairs(value).all(test));
                assert_eq!(found, Vec::from_iter(expected.map(|it| *it.0)));
            }
            let away = |value: &[f64]| -> f64 {
                let gap = |((low, high), (at, _)): ((f64, f64), (f64, f64))| {
                    if at < low {
                        low - at
                    } else if at > high {
                        at - high
                    } else {
                        0.0
                    }
                };
                pairs(value)
                    .map(gap)
                    .map(|it| if distance == "euclid" { it * it } else { it })
                    .sum()
            };
            let mut expected = Vec::from_iter(model.values());
            expected.sort_by(|a, b| away(&a.0).total_cmp(&away(&b.0)));
            let skipped = random.usize(..=expected.len());
            let after = skipped.checked_sub(1).map(|last| &expected[last].1);
            assert_eq!(
                ids(index.nearest(&rect, after)),
                ids(expected[skipped..].iter().map(|it| &it.1))
            );
        });
    }
}

use serde_json::{Value as Json, json};

use super::journal::Entry;
use super::*;
use crate::proto::{Dml, SpaceId, Write};
use crate::storage::schema::system::{FUNC, INDEX, PRIV, SPACE, USER};

fn put(space: SpaceId, row: Json) -> Dml<'static> {
    Dml { space, write: Write::Replace { tuple: msgpack::serialize(&row).into() } }
}

fn space(id: u32, name: &str, options: Json) -> [Dml<'static>; 2] {
    [
        put(SPACE, json!([id, 1, name, "memtx", 0, options, [{"name": "id", "type": "unsigned"}]])),
        put(INDEX, json!([id, 0, "pk", "tree", {"unique": true}, [[0, "unsigned"]]])),
    ]
}

fn function(id: u32, name: &str) -> Dml<'static> {
    let row = json!([
        id,
        1,
        name,
        0,
        "LUA",
        "",
        "function",
        [],
        "any",
        "none",
        "none",
        false,
        false,
        true,
        ["LUA"],
        {},
        "",
        "",
        ""
    ]);
    put(FUNC, row)
}

fn edits(writes: impl IntoIterator<Item = Dml<'static>>) -> Vec<Edit> {
    Scratch::new().unwrap().try_out(&Vec::from_iter(writes)).unwrap()
}

fn described(edits: &[Edit]) -> Description {
    Tables::of(&Scratch::new().unwrap().after(edits).unwrap()).describe()
}

fn shop() -> Vec<Edit> {
    let parent = json!({"foreign_key": {"buyer": {"space": 600, "field": {"id": "id"}}}});
    let access = [
        put(USER, json!([32, 1, "app", "user", {}])),
        put(USER, json!([33, 1, "local", "user", {}])),
        function(100, "buy"),
        put(PRIV, json!([1, 32, "space", 601, 1])),
        put(PRIV, json!([1, 32, "function", 100, 4])),
    ];
    edits(
        space(600, "buyers", json!({}))
            .into_iter()
            .chain(space(601, "orders", parent))
            .chain(access),
    )
}

#[test]
fn a_change_means_the_same_where_its_ids_are_taken() {
    let others = [put(USER, json!([32, 1, "other", "user", {}])), function(100, "other")];
    let mut all = edits(space(600, "other", json!({})).into_iter().chain(others));
    all.extend(shop());
    let (crowded, plain) = (described(&all), described(&shop()));
    for object in &plain.0 {
        assert!(crowded.find(object).is_some_and(|found| found.is_like(object)), "{object:?}");
    }
    all.extend(shop());
    assert_eq!(described(&all), crowded, "making it again changes nothing");
}

#[test]
fn a_reversion_leaves_what_there_was() {
    let entry = Entry { number: 1, id: 7, edits: shop(), reverts: None };
    let failure = journal::Failure::new(&"a".into(), &crate::proto::Error::unsupported("it"));
    let both = [entry.edits.clone(), entry.reversion(failure).edits].concat();
    assert_eq!(described(&both), described(&[]));
}

#[test]
fn a_router_has_only_the_shared_users_and_forgets_what_the_cluster_has_dropped() {
    let mut all = shop();
    let app = all.iter().find(|edit| edit.users().any(|name| name == "app")).unwrap().clone();
    all.extend(app.marks(|_| true));
    let (mut router, cluster) = (Scratch::new().unwrap(), described(&all));
    router.follow(&cluster).unwrap();
    let copy = Tables::of(router.database()).describe();
    let subjects = [(Kind::User, "app"), (Kind::Space, "orders"), (Kind::User, "local")];
    assert_eq!(subjects.map(|subject| copy.has(subject)), [true, true, false]);
    assert_eq!(
        copy.0.iter().filter(|it| it.kind == Kind::Grant && it.subject().1 == "app").count(),
        2
    );
    router.follow(&described(&[])).unwrap();
    assert_eq!(Tables::of(router.database()).describe(), described(&[]));
}

#[test]
fn only_an_index_of_an_existing_space_is_a_step_of_its_own() {
    let mut entry = Entry { number: 1, id: 7, edits: shop(), reverts: None };
    assert_eq!(entry.step(0), (0..entry.edits.len(), false));
    entry.edits.remove(2);
    assert_eq!(
        [0, 2, 3].map(|done| entry.step(done)),
        [(0..2, false), (2..3, true), (3..8, false)]
    );
}

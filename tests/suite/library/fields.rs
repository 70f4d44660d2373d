//! A struct's fields and a space's, and values that must come back as they were written.

use std::time::{Duration, UNIX_EPOCH};

use lycosa::values::{Datetime, Decimal, Uuid};
use lycosa::{Client, Subscription};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::support::{Server, json};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Swapped {
    id: u64,
    end: Option<u64>,
    start: Option<u64>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Short {
    id: u64,
    end: u64,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Renamed {
    id: u64,
    begin: Option<u64>,
}

const RAW: Space<(u64, Option<u64>, Option<u64>)> = Space::new("trips");
const SWAPPED: Space<Swapped> = Space::new("trips");
const SHORT: Space<Short> = Space::new("trips");
const RENAMED: Space<Renamed> = Space::new("trips");

fn trips() -> SpaceSchema {
    let space = SpaceSchema::new("trips").field("id", Type::Unsigned);
    let space = space.optional("start", Type::Unsigned).optional("end", Type::Unsigned);
    space.primary_key(["id"]).index("start", ["start"])
}

/// The same steps on a handle, whose reads are plain calls, and on a client.
macro_rules! check_fields {
    ($db:expr $(, $await:ident)?) => {{
        let db = $db;
        db.declare(&Schema::new().space(trips())).await.unwrap();
        let trip = || Swapped { id: 1, end: Some(20), start: Some(10) };
        assert_eq!(db.insert(SWAPPED, &trip()).await.unwrap().row().unwrap(), Some(trip()));
        assert_eq!(db.get(RAW, 1)$(.$await)?.unwrap(), Some((1, Some(10), Some(20))));
        assert_eq!(db.select(SHORT)$(.$await)?.unwrap(), [Short { id: 1, end: 20 }]);
        assert!(db.get(RENAMED, 1)$(.$await)?.unwrap_err().to_string().contains("`begin`"));
        assert_eq!(kind(db.replace(RENAMED, &Renamed { id: 1, begin: None }).await), ErrorKind::Encoding);

        for id in [1, 2] {
            db.replace(SHORT, &Short { id, end: 30 }).await.unwrap();
        }
        let rows = [(1, Some(10), Some(30)), (2, None, Some(30))];
        assert_eq!(db.select(RAW)$(.$await)?.unwrap(), rows);
        assert_eq!(db.select(RAW.index("start").range(..50))$(.$await)?.unwrap(), rows[..1]);
        assert_eq!(db.select(RAW.index("start").range(..50).rev())$(.$await)?.unwrap(), rows[..1]);
        assert_eq!(db.select(RAW.index("start"))$(.$await)?.unwrap().len(), 2);
    }};
}

#[test]
fn fields_go_by_name_a_replace_keeps_the_unknown_ones_and_a_range_has_no_nulls() {
    run(async {
        let node = Node::builder().in_memory().start().unwrap();
        node.handle().ready().await.unwrap();
        let mut changes = node.handle().changes(Subscription::from_now()).unwrap();
        check_fields!(node.handle());
        let first = loop {
            let commit = next_commit(&mut changes).await;
            if let Some(trip) =
                commit.changes.iter().find_map(|it| it.new_row::<Swapped>().unwrap())
            {
                break trip;
            }
        };
        assert_eq!((first.start, first.end), (Some(10), Some(20)));

        let server = Server::lycosa().started();
        check_fields!(Client::connect([server.uri()]).await.unwrap(), await);
    });
}

#[test]
fn a_follower_runs_no_transaction_and_starts_with_a_field_that_its_master_lacks() {
    run(async {
        let master = Server::lycosa().started();
        let old = Schema::new().space(trips());
        Client::connect([master.uri()]).await.unwrap().declare(&old).await.unwrap();
        let folder = tempfile::tempdir().unwrap();
        let node = Node::builder().data_dir(folder.path()).option("read_only", true);
        let node = node.option("replication", master.uri()).start().unwrap();
        let db = node.handle();
        let abort = |_: &mut lycosa::Transaction| Err::<(), _>(lycosa::Error::abort("sold out"));
        assert_eq!(kind(db.transaction(abort).await), ErrorKind::ReadOnly);

        db.declare(&Schema::new().space(trips().optional("note", Type::String))).await.unwrap();
        db.configure("read_only", false).await.unwrap();
        let definitions: Space<serde_json::Value> = Space::new("_space");
        crate::support::wait_until("the field to be added", || {
            db.get(definitions.index("name"), "trips").unwrap().unwrap()[6][3]["name"]
                == json!("note")
        });
    });
}

#[test]
fn declaring_what_is_there_needs_no_quorum() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let node = Node::builder().data_dir(folder.path()).start().unwrap();
        let (db, schema) = (node.handle(), Schema::new().space(trips().synchronous()));
        db.declare(&schema).await.unwrap();
        db.once("setup", |_| Ok(())).await.unwrap();
        db.promote().await.unwrap();
        db.configure("replication_synchro_timeout", 1000).await.unwrap();
        db.configure("replication_synchro_quorum", 2).await.unwrap();
        tokio::select! {
            biased;
            written = db.insert(RAW, &(1, None, None)) => panic!("{written:?}"),
            declared = async { db.declare(&schema).await.and(db.once("setup", |_| Ok(())).await) } => {
                assert_eq!(declared.unwrap(), None)
            }
        }
    });
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Tagged {
    Paid { by: Uuid, at: Datetime, sum: Decimal },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Id(Uuid),
    Time(Datetime),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Order {
    id: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    tags: Vec<String>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    note: String,
    event: Tagged,
    reference: Untagged,
    shipped: Option<Datetime>,
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_row_comes_back_from_a_tuple_and_from_json_as_it_was(
        (tags, note) in (prop::collection::vec(Just("tag".to_owned()), 0..2), prop_oneof![Just(""), Just("note")]),
        (bits, nanoseconds, cents, is_id) in (any::<u128>(), 0..u64::MAX / 4, any::<i32>(), any::<bool>()),
    ) {
        let (by, at) = (format!("{bits:032x}").parse().unwrap(), Datetime(UNIX_EPOCH + Duration::from_nanos(nanoseconds)));
        let order = Order {
            id: 1,
            tags,
            note: note.into(),
            event: Tagged::Paid { by, at, sum: format!("{cents}e-2").parse().unwrap() },
            reference: if is_id { Untagged::Id(by) } else { Untagged::Time(at) },
            shipped: is_id.then_some(at),
        };
        prop_assert_eq!(&Tuple::encode(&order).unwrap().decode::<Order>().unwrap(), &order);
        prop_assert_eq!(&serde_json::from_str::<Order>(&serde_json::to_string(&order).unwrap()).unwrap(), &order);

        let milliseconds = nanoseconds / 1_000_000;
        let seconds = format!("{}.{:03}", milliseconds / 1000, milliseconds % 1000);
        prop_assert_eq!(serde_json::from_str::<Datetime>(&seconds).unwrap().0, UNIX_EPOCH + Duration::from_millis(milliseconds));
    }
}

#[test]
fn a_field_beyond_the_format_and_an_alias_are_read_back() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Wider {
        id: u64,
        extra: u64,
        text: String,
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Renamed {
        #[serde(alias = "key", alias = "number")]
        id: u64,
    }
    run(async {
        let db = Embedded::master(|node| node).await;
        let row = Wider { id: 1, extra: 7, text: "a".into() };
        db.insert(Space::new("notes"), &row).await.unwrap();
        assert_eq!(db.get(Space::new("notes"), 1).unwrap(), Some(row));
        assert_eq!(db.get(Space::new("notes"), 1).unwrap(), Some(Renamed { id: 1 }));
    });
}

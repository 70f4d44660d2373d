//! Spaces that take their fields from a struct, other crates' types in them, and reading them in pages.

use std::num::NonZeroU32;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use chrono::{DateTime, FixedOffset, NaiveDate, Utc};
use lycosa::schema::Part;
use lycosa::{Client, Config, Query, Router, Update};
use rust_decimal::Decimal;
use time::OffsetDateTime;
use uuid::Uuid;

use super::*;
use crate::support::server::{Program, unused_address};
use crate::support::{Json, Server, assert_has, json};

#[test]
fn a_space_gets_its_fields_from_its_struct() {
    #[derive(Deserialize)]
    struct Id(#[expect(dead_code)] lycosa::values::Uuid);
    #[derive(Deserialize)]
    enum State {
        Open,
        Closed,
    }
    #[derive(Deserialize)]
    #[expect(dead_code)]
    enum Tree {
        Leaf,
        Branch(Box<Tree>),
    }
    #[derive(Deserialize)]
    struct Chain(#[expect(dead_code)] Option<Box<Chain>>);
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    #[expect(dead_code)]
    struct Row {
        id: Option<u64>,
        #[serde(alias = "aa", alias = "zz")]
        owner_id: Id,
        count: NonZeroU32,
        day: NaiveDate,
        state: State,
        #[serde(default)]
        tags: Vec<String>,
        tree: Tree,
        spider: Spider,
        sum: Option<lycosa::values::Decimal>,
        #[serde(with = "chrono::serde::ts_seconds")]
        seconds: DateTime<Utc>,
        #[serde(with = "time::serde::rfc3339")]
        at: OffsetDateTime,
        ratio: f64,
        anything: Json,
        #[serde(skip)]
        cache: u8,
        #[serde(default)]
        is_new: bool,
        chain: Chain,
    }
    run(async {
        let db = Embedded::start(|node| node);
        let rows = SpaceSchema::of(Space::<Row>::new("rows")).field("ratio", Type::Number);
        db.declare(&Schema::new().space(rows.primary_key(["id"]))).await.unwrap();
        assert_eq!(
            format_of(&db, "rows"),
            "id:unsigned ownerId:uuid count:unsigned day:string state:string tags:array? tree:any spider:map sum:decimal? \
             seconds:integer at:datetime ratio:number anything:any isNew:boolean? chain:any?"
        );
    });
}

fn format_of(db: &Handle, space: &str) -> String {
    let row: Json = db.get(Space::new("_space").index("name"), space).unwrap().unwrap();
    let field = |field: &Json| {
        let [name, kind] = ["name", "type"].map(|key| field[key].as_str().unwrap());
        format!("{name}:{kind}{}", if field["is_nullable"] == true { "?" } else { "" })
    };
    Vec::from_iter(row[6].as_array().unwrap().iter().map(field)).join(" ")
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Payment {
    id: Uuid,
    sum: Decimal,
    system: SystemTime,
    chrono: DateTime<FixedOffset>,
    time: OffsetDateTime,
    utc: time::UtcDateTime,
    jiff: Option<jiff::Timestamp>,
}

const PAYMENTS: Space<Payment> = Space::new("payments");

fn payment(number: u32) -> Payment {
    let system = UNIX_EPOCH + Duration::new(1_800_000_000 + u64::from(number), number);
    Payment {
        id: Uuid::from_u128(0xaaaaaaaa_0000_4000_8000_000000000000 + u128::from(number)),
        sum: Decimal::new(5 * i64::from(number), 1),
        system,
        chrono: DateTime::<Utc>::from(system)
            .with_timezone(&FixedOffset::east_opt(19_800).unwrap()),
        time: OffsetDateTime::from(system)
            .to_offset(time::UtcOffset::from_hms(-3, -30, 0).unwrap()),
        utc: system.into(),
        jiff: Some(system.try_into().unwrap()),
    }
}

fn payments() -> Schema {
    let space = SpaceSchema::of(PAYMENTS).primary_key(["id"]);
    let indexed = ["sum", "system", "chrono", "time", "utc", "jiff"];
    Schema::new().space(indexed.into_iter().fold(space, |space, name| space.index(name, [name])))
}

/// The same steps on a handle, whose reads are plain calls, on a client and on a router.
macro_rules! check_payments {
    ($db:expr $(, $await:ident)?) => {{
        let (db, all) = (&$db, Vec::from_iter((18..23).map(payment)));
        db.declare(&payments()).await.unwrap();
        for row in &all {
            db.insert(PAYMENTS, row).await.unwrap();
        }
        let Payment { id, sum, system, chrono, time, utc, jiff } = all[1].clone();
        let found = db.get(PAYMENTS, id)$(.$await)?.unwrap().unwrap();
        assert_eq!(format!("{found:?}"), format!("{:?}", all[1]), "it keeps offsets and scales");
        for query in [
            PAYMENTS.range(id..),
            PAYMENTS.index("sum").range(sum..),
            PAYMENTS.index("system").range(system..),
            PAYMENTS.index("chrono").range(chrono.to_utc()..),
            PAYMENTS.index("time").range(time..),
            PAYMENTS.index("utc").range(utc..),
            PAYMENTS.index("jiff").range(jiff..),
            PAYMENTS.index("time").all().after(&all[0]),
        ] {
            assert_eq!(db.select(query)$(.$await)?.unwrap(), all[1..]);
        }
        db.update(PAYMENTS, id, Update::new().add("sum", Decimal::new(25, 2)).set("system", UNIX_EPOCH)).await.unwrap();
        let changed = Payment { sum: Decimal::new(975, 2), system: UNIX_EPOCH, ..all[1].clone() };
        assert_eq!(db.select(PAYMENTS.index("time").matching(time))$(.$await)?.unwrap(), [changed]);
        db.delete(PAYMENTS, id).await.unwrap();
        assert_eq!(db.get(PAYMENTS, id)$(.$await)?.unwrap(), None);
    }};
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Visit {
    room: String,
    day: Option<u8>,
    id: u64,
}

type Filter = fn(&Visit) -> bool;

const VISITS: Space<Visit> = Space::new("visits");
const BY_ROOM: Index<Visit> = VISITS.index("room");

fn visits() -> (Schema, Vec<Visit>) {
    let space = SpaceSchema::of(VISITS).primary_key(["id"]).index("room", ["room", "day"]);
    let space = space.index("any case", [Part::new("room").case_insensitive()]);
    let mut random = fastrand::Rng::with_seed(1);
    let visit = |id| {
        let room = ["Attic", "at", "attic", "atü", "au", "cellar"][random.usize(..6)].into();
        Visit { room, day: random.u8(..4).checked_sub(1), id }
    };
    let mut rows = Vec::from_iter((0..90).map(visit));
    rows.sort();
    (Schema::new().space(space), rows)
}

async fn check_pages(rows: &[Visit], select: impl AsyncFn(Query<'static, Visit>) -> Vec<Visit>) {
    let cases: [(_, Filter); 7] = [
        (BY_ROOM.all(), |_| true),
        (BY_ROOM.matching("attic"), |it| it.room == "attic"),
        (BY_ROOM.matching(("attic", 1)), |it| it.room == "attic" && it.day == Some(1)),
        (BY_ROOM.matching("attic").range(1..), |it| it.room == "attic" && it.day >= Some(1)),
        (BY_ROOM.matching("attic").range(..2), |it| {
            it.room == "attic" && it.day.is_some_and(|day| day < 2)
        }),
        (BY_ROOM.range("attic".."cellar"), |it| ("attic".."cellar").contains(&&*it.room)),
        (BY_ROOM.starting_with("at"), |it| it.room.starts_with("at")),
    ];
    for (query, is_in) in cases {
        let (mut query, mut expected) =
            (query, Vec::from_iter(rows.iter().filter(|it| is_in(it)).cloned()));
        assert!(expected.len() > 2);
        for is_reversed in [false, true] {
            let mut pages: Vec<Visit> = Vec::new();
            loop {
                let page = select(query.clone().after(pages.last()).limit(2)).await;
                if page.is_empty() {
                    break;
                }
                assert!(page.len() == 2 || pages.len() + 1 == expected.len());
                pages.extend(page);
            }
            assert_eq!(pages, expected);
            // These rows do not exist, and may be outside the query.
            for room in ["", "attic", "z"] {
                let gone = Visit { room: room.into(), day: Some(1), id: 1000 };
                let rest = expected.iter().filter(|it| (**it > gone) != is_reversed).cloned();
                assert_eq!(select(query.clone().after(&gone)).await, Vec::from_iter(rest));
            }
            expected.reverse();
            query = query.rev();
        }
    }
    let found = select(VISITS.index("any case").starting_with("AT")).await;
    assert_eq!(
        found.len(),
        rows.iter().filter(|it| it.room.to_lowercase().starts_with("at")).count()
    );
}

async fn check_pages_of_server(address: String) {
    let (client, (schema, rows)) = (Client::connect([address]).await.unwrap(), visits());
    client.declare(&schema).await.unwrap();
    futures_util::future::try_join_all(rows.iter().map(|row| client.replace(VISITS, row)))
        .await
        .unwrap();
    check_pages(&rows, async |query| client.select(query).await.unwrap()).await;
}

#[test]
fn a_handle_and_a_client_page_through_any_query_and_store_other_crates_types_as_tarantools() {
    run(async {
        let db = Embedded::start(|node| node.option("wal_mode", "write"));
        check_payments!(db);
        assert_eq!(
            format_of(&db, "payments"),
            "id:uuid sum:decimal system:datetime chrono:datetime time:datetime utc:datetime jiff:datetime?"
        );
        db.transaction(|transaction| transaction.drop_space(PAYMENTS)).await.unwrap();
        check_payments!(Client::connect([db.uri()]).await.unwrap(), await);

        check_pages_of_server(db.uri()).await;
        check_pages(&visits().1, async |query| {
            let rows = db.select(query.clone()).unwrap();
            assert_eq!(db.count(query).unwrap(), rows.len());
            rows
        })
        .await;
        assert_eq!(kind(db.select(VISITS.starting_with("1"))), ErrorKind::Invalid);
    });
}

#[test]
fn a_router_pages_through_any_query_and_stores_other_crates_types_as_tarantools() {
    run(async {
        let set = |id: &str| json!({"replicas": {id: {"uri": format!("storage:secret@{}", unused_address()), "master": true}}});
        let sharding = json!({"a": set("a1"), "b": set("b1")});
        let start = |id| Node::builder().in_memory().sharding(&sharding, id).start().unwrap();
        let _nodes = ["a1", "b1"].map(start);
        let mut config = Config::default();
        config.set("sharding", &sharding.to_string()).unwrap();
        config.set("identification_mode", "name_as_key").unwrap();
        let router = Router::new(&config).unwrap().with_timeout(TIMEOUT);
        router.bootstrap().await.unwrap();
        check_payments!(router, await);

        let (schema, rows) = visits();
        router.declare(&schema).await.unwrap();
        router.declare(&schema).await.unwrap();
        futures_util::future::try_join_all(rows.iter().map(|row| router.insert(VISITS, row)))
            .await
            .unwrap();
        check_pages(&rows, async |query| router.select(query).await.unwrap()).await;
    });
}

#[test]
fn pages_and_prefixes_follow_the_order_of_a_descending_or_collated_part() {
    run(async {
        let (db, (schema, mut rows)) =
            (Embedded::start(|node| node.option("wal_mode", "write")), visits());
        db.declare(&schema).await.unwrap();
        rows.push(Visit { room: "at\u{1f577}".into(), day: None, id: 100 });
        futures_util::future::try_join_all(rows.iter().map(|row| db.insert(VISITS, row)))
            .await
            .unwrap();
        let part = |field, kind| json!({"field": field, "type": kind, "is_nullable": field == 1, "sort_order": "desc"});
        let index = json!([512, 9, "down", "tree", {"unique": false}, [part(0, "string"), part(1, "unsigned")]]);
        db.insert(Space::new("_index"), &index).await.unwrap();
        let client = Client::connect([db.uri()]).await.unwrap();
        let (down, any_case) = (VISITS.index("down"), VISITS.index("any case"));
        let cases: [(_, Filter); 3] = [
            (down.starting_with("at"), |it| it.room.starts_with("at")),
            (down.matching("attic").range(1..), |it| {
                it.room == "attic" && it.day.is_some_and(|day| day <= 1)
            }),
            (any_case.starting_with("ÁT"), |it| it.room.to_lowercase().starts_with("at")),
        ];
        for (query, is_in) in cases {
            for query in [query.clone(), query.rev()] {
                let all = db.select(query.clone()).unwrap();
                assert!(all.iter().all(is_in));
                assert_eq!(all.len(), rows.iter().filter(|it| is_in(it)).count());
                for (at, row) in all.iter().enumerate() {
                    let rest = query.clone().after(row);
                    assert_eq!(db.select(rest.clone()).unwrap(), all[at + 1..]);
                    assert_eq!(client.select(rest).await.unwrap(), all[at + 1..]);
                }
            }
        }
    });
}

#[test]
fn a_query_that_would_skip_or_repeat_rows_or_give_others_is_refused() {
    #[derive(Debug, Serialize, Deserialize)]
    struct WithDefault {
        room: String,
        #[serde(default)]
        day: u8,
        id: u64,
    }
    #[derive(Debug, Serialize, Deserialize)]
    struct WithoutDay {
        room: String,
        id: u64,
    }
    fn second_page<T: std::fmt::Debug + Serialize + serde::de::DeserializeOwned>(
        db: &Handle,
    ) -> String {
        let query = Space::<T>::new("visits").index("room").all().limit(1);
        let first = db.select(query.clone()).unwrap();
        db.select(query.after(first.last())).unwrap_err().to_string()
    }
    run(async {
        let db = Embedded::start(|node| node);
        let cased =
            SpaceSchema::of(VISITS).index("cased", [Part::new("room").collation("unicode")]);
        db.declare(&visits().0.space(cased.primary_key(["id"]))).await.unwrap();
        db.insert(VISITS, &Visit { room: "Attic".into(), day: None, id: 1 }).await.unwrap();
        assert_has(second_page::<WithDefault>(&db), "make that field an Option");
        assert_has(second_page::<WithoutDay>(&db), "needs the fields of this key");
        let refusal = db.select(VISITS.index("cased").starting_with("at")).unwrap_err();
        assert_has(refusal.to_string(), "case_insensitive");
    });
}

#[test]
fn a_decimal_is_read_exactly_or_not_at_all() {
    let read = |text: &str| {
        let stored = Tuple::encode(&(text.parse::<lycosa::values::Decimal>().unwrap(),)).unwrap();
        stored.decode::<(Option<Decimal>,)>().map(|row| row.0.unwrap().to_string())
    };
    for text in
        ["0", "-100", "0.00000010", &Decimal::MAX.to_string(), &Decimal::new(1, 28).to_string()]
    {
        assert_eq!(read(text).unwrap(), text);
    }
    for text in [format!("0.{}", "3".repeat(29)), format!("9.{}", "9".repeat(28))] {
        assert_has(read(&text).unwrap_err().to_string(), "would round");
    }
}

#[test]
fn in_a_field_of_another_type_a_uuid_or_a_time_keeps_the_form_that_serde_gives_it() {
    run(async {
        let db = Embedded::start(|node| node);
        let space = SpaceSchema::new("old").field("id", Type::Varbinary).field("at", Type::String);
        db.declare(&Schema::new().space(space.field("system", Type::Map).primary_key(["id"])))
            .await
            .unwrap();
        let Payment { id, chrono, system, .. } = payment(1);
        db.insert(Space::new("old"), &(id, chrono, system)).await.unwrap();
        assert_eq!(db.get(Space::new("old"), id).unwrap(), Some((id, chrono, system)));
    });
}

#[test]
#[ignore = "needs Debian's tarantool 2.6"]
fn a_client_pages_through_a_server_that_has_no_pagination() {
    let server = Server::new(Program::Tarantool("tarantool".into())).started();
    run(check_pages_of_server(server.uri()));
}

#[test]
#[ignore = "needs a Tarantool 3 binary in TARANTOOL_BIN"]
fn tarantool_3_takes_a_clients_pages_times_and_calls() {
    let server =
        Server::new(Program::Tarantool(std::env::var_os("TARANTOOL_BIN").unwrap())).started();
    run(async {
        check_pages_of_server(server.uri()).await;
        let client = Client::connect([server.uri()]).await.unwrap();
        check_payments!(client, await);
        server.client().eval("rawset(_G, 'first', function() return tostring(box.space.payments:select()[1].chrono) end)");
        assert_eq!(
            client.call::<String>("first", ()).await.unwrap(),
            "2027-01-15T13:30:18.000000018+0530"
        );
    });
}

//! Programs of two versions on one replica set.

use std::time::{SystemTime, UNIX_EPOCH};

use lycosa::schema::Part;
use lycosa::{Transaction, Update};

use super::passing::trio;
use super::*;
use crate::support::server::Program;
use crate::support::{Json, Server, assert_has, json, wait_until};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct First {
    id: u64,
    name: String,
    phone: String,
}

/// It has a new field in the middle, and another has become optional.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Second {
    id: u64,
    #[serde(default)]
    visits: u32,
    name: String,
    phone: Option<String>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Third {
    id: u64,
    name: String,
    phone: String,
    login: String,
}

const FIRST: Space<First> = Space::new("guests");
const SECOND: Space<Second> = Space::new("guests");
const THIRD: Space<Third> = Space::new("guests");

fn guests<T: serde::de::DeserializeOwned>(space: Space<T>) -> SpaceSchema {
    SpaceSchema::of(space).primary_key(["id"]).index("phone", ["phone", "name"])
}

fn only(space: SpaceSchema) -> Schema {
    Schema::new().space(space)
}

fn guest(id: u64) -> First {
    First { id, name: format!("Guest {id}"), phone: id.to_string() }
}

async fn first_version(db: &Handle) {
    db.declare(&only(guests(FIRST))).await.unwrap();
    for id in [1, 2] {
        db.replace(FIRST, &guest(id)).await.unwrap();
    }
}

fn third() -> SpaceSchema {
    guests(THIRD).unique_index("login", ["login"])
}

/// It alters two spaces that have rows, and writes in between.
fn add_login(transaction: &mut Transaction) -> lycosa::Result<()> {
    transaction.declare(&only(third()))?;
    for First { id, name, .. } in transaction.select(FIRST)? {
        transaction.update(FIRST, id, Update::new().set("login", name.to_lowercase()))?;
    }
    transaction
        .declare(&only(notes("notes").field("stars", Type::Unsigned).index("stars", ["stars"])))?;
    transaction.update(NOTES, 1, Update::new().set("stars", 5)).map(drop)
}

#[test]
fn a_follower_that_is_upgraded_first_declares_and_migrates_beside_the_old_program() {
    run(async {
        let [old, new, other] = &trio().await;
        first_version(old).await;
        let second = only(guests(SECOND).index("visits", ["visits"]));
        new.declare(&second).await.unwrap();
        let row = Second { id: 3, visits: 1, name: "Guest 3".into(), phone: None };
        new.insert(SECOND, &row).await.unwrap();
        assert_eq!(new.select(SECOND.index("phone").matching(None::<&str>)).unwrap(), [row]);

        let count = |transaction: &mut Transaction| {
            transaction.update(SECOND, 3, Update::new().add("visits", 1))?;
            transaction.update(SECOND, 1, Update::new().set("visits", 7)).map(drop)
        };
        let ran = tokio::try_join!(new.once("count", count), other.once("count", count)).unwrap();
        assert!(ran.0.is_some() != ran.1.is_some());
        assert_eq!(other.get(SECOND, 3).unwrap().unwrap().visits, 2);

        // The old program starts again, undoes nothing, and its writes keep the new field.
        first_version(old).await;
        let before = old.position().unwrap();
        old.declare(&second).await.unwrap();
        assert_eq!(old.position().unwrap(), before);
        assert_eq!(old.get(SECOND, 1).unwrap().unwrap().visits, 7);
    });
}

#[test]
fn a_replica_that_cannot_lead_starts_without_its_migration_and_runs_it_when_it_can_write() {
    run(async {
        let master = Embedded::master(|node| node).await;
        first_version(&master).await;
        master.insert(NOTES, &(1, "a".into())).await.unwrap();
        let replica =
            Embedded::start(|node| node.replication([master.uri()]).option("read_only", true));
        replica.caught_up().await.unwrap();
        replica.configure("replication_connect_timeout", 1).await.unwrap();
        assert_eq!(replica.once("login", add_login).await.unwrap(), None);
        replica.declare(&only(third().index("name", ["name"]))).await.unwrap();
        assert_eq!(kind(replica.count(THIRD.index("login"))), ErrorKind::NoSuchIndex);

        master.node.stop().await.unwrap();
        replica.configure("read_only", false).await.unwrap();
        wait_until("the declaration", || replica.count(THIRD.index("name")).is_ok());
        assert_eq!(replica.get(THIRD.index("login"), "guest 2").unwrap().unwrap().id, 2);
    });
}

fn a_migration_adds_a_field_fills_it_and_indexes_it(program: Program) {
    run(async {
        let db = Embedded::master(|node| node).await;
        let replica = Server::new(program).with("replication", [db.uri()]).started();
        first_version(&db).await;
        db.insert(NOTES, &(1, "a".into())).await.unwrap();
        assert_has(
            db.declare(&only(third())).await.unwrap_err().to_string(),
            "filled in Handle::once",
        );

        let before = db.position().unwrap();
        let same_login = |transaction: &mut Transaction| {
            add_login(transaction)?;
            transaction.update(FIRST, 2, Update::new().set("login", "guest 1")).map(drop)
        };
        assert_eq!(kind(db.once("login", same_login).await), ErrorKind::DuplicateKey);
        let unfilled = db.once("login", |transaction| transaction.declare(&only(third()))).await;
        assert_has(
            unfilled.unwrap_err().to_string(),
            "space 'guests' does not fit its declaration",
        );
        assert_eq!(db.position().unwrap(), before);

        assert_eq!(db.once("login", add_login).await.unwrap(), Some(()));
        assert_eq!(db.once("login", add_login).await.unwrap(), None);
        assert_eq!(db.get(THIRD.index("login"), "guest 2").unwrap().unwrap().id, 2);
        assert_eq!(db.count(NOTES.index("stars").matching(5)).unwrap(), 1);
        assert_eq!(kind(db.insert(FIRST, &guest(3)).await), ErrorKind::Invalid);

        db.declare(&only(third().optional("phone", Type::String))).await.unwrap();
        db.insert(Space::new("guests"), &(3, "Guest 3", (), "third")).await.unwrap();
        let lsn = db.position().unwrap().lsns().next().unwrap().1;
        wait_until("the replica", || {
            assert_ne!(replica.link(1)["upstream"]["status"], "stopped", "{}", replica.link(1));
            replica.vclock().get("1") == Some(&lsn)
        });
    });
}

#[test]
fn with_a_lycosa_follower_a_migration_adds_a_field_fills_it_and_indexes_it() {
    a_migration_adds_a_field_fills_it_and_indexes_it(Program::Lycosa);
}

#[test]
#[ignore = "needs Debian's tarantool 2.6"]
fn with_a_tarantool_follower_a_migration_adds_a_field_fills_it_and_indexes_it() {
    a_migration_adds_a_field_fills_it_and_indexes_it(Program::Tarantool("tarantool".into()));
}

#[test]
fn no_write_of_the_old_program_comes_between_a_migration_and_its_indexes() {
    run(async {
        let [db, follower, _other] = &trio().await;
        db.declare(&schema()).await.unwrap();
        first_version(db).await;
        db.insert(NOTES, &(1, "a".into())).await.unwrap();
        let ((release, released), (enter, entered)) =
            (std::sync::mpsc::channel::<()>(), tokio::sync::oneshot::channel());
        let migration = db.once("login", move |transaction| {
            _ = (enter.send(()), released.recv());
            add_login(transaction)
        });
        let write = async {
            entered.await.unwrap();
            let row = guest(3);
            tokio::join!(biased; db.insert(FIRST, &row), async { drop(release) }).0
        };
        let (migrated, written) = tokio::join!(migration, write);
        assert_eq!((migrated.unwrap(), kind(written)), (Some(()), ErrorKind::Invalid));
        follower.wait_for(&db.position().unwrap()).await.unwrap();
        assert_eq!(follower.count(THIRD.index("login")).unwrap(), 2);
    });
}

/// Leaves what a crash does after the commit of a migration that gives the notes a unique index, and rewrites their format.
async fn cut_short(db: &Handle) {
    let bytes = |tuple: Json| serde_bytes::ByteBuf::from(Tuple::encode(&tuple).unwrap().as_bytes());
    let space: Json = db.get(Space::new("_space"), 513).unwrap().unwrap();
    let index = json!([513, 1, "text", "tree", {"unique": true}, [[1, "string"]]]);
    let left = [("notes", 280, bytes(space)), ("notes", 288, bytes(index))];
    db.insert(Space::new("_schema"), &("oncecut",)).await.unwrap();
    db.insert(Space::new("_schema"), &("unfinished_oncecut", left)).await.unwrap();
}

#[test]
fn a_migration_that_was_cut_short_is_finished_without_undoing_what_was_declared_since() {
    run(async {
        let db = Embedded::master(|node| node).await;
        cut_short(&db).await;
        let starred =
            only(notes("notes").optional("stars", Type::Unsigned).index("stars", ["stars"]));
        db.declare(&starred).await.unwrap();
        for id in [1, 2] {
            db.insert(NOTES, &(id, "twice".into())).await.unwrap();
        }
        let misfit = db.once::<()>("cut", |_| unreachable!()).await.unwrap_err();
        assert_has(misfit.to_string(), "mend that row");

        db.delete(NOTES, 2).await.unwrap();
        assert_eq!(db.once::<()>("cut", |_| unreachable!()).await.unwrap(), None);
        assert_eq!(db.count(NOTES.index("text")).unwrap(), 1);
        assert_eq!(db.count(Space::<()>::new("_schema").starting_with("unfinished")).unwrap(), 0);
        let before = db.position().unwrap();
        db.declare(&starred).await.unwrap();
        assert_eq!(db.position().unwrap(), before);
    });
}

#[test]
fn a_migration_that_was_cut_short_brings_back_no_space_that_was_dropped_since() {
    run(async {
        let db = Embedded::master(|node| node).await;
        cut_short(&db).await;
        db.transaction(|transaction| transaction.drop_space(NOTES)).await.unwrap();
        assert_eq!(db.once::<()>("cut", |_| unreachable!()).await.unwrap(), None);
        assert_eq!(kind(db.count(NOTES)), ErrorKind::NoSuchSpace);
    });
}

#[test]
fn no_migration_runs_after_one_that_was_put_off_and_has_failed() {
    run(async {
        let master = Embedded::master(|node| node).await;
        let replica =
            Embedded::start(|node| node.replication([master.uri()]).option("read_only", true));
        replica.caught_up().await.unwrap();
        replica.configure("replication_connect_timeout", 1).await.unwrap();
        let fail = |_: &mut Transaction| Err::<(), _>(lycosa::Error::abort("a bad row"));
        assert_eq!(replica.once("first", fail).await.unwrap(), None);

        master.node.stop().await.unwrap();
        replica.configure("read_only", false).await.unwrap();
        replica.writable().await.unwrap();
        let error = replica.once("second", |_| Ok(())).await.unwrap_err().to_string();
        assert_has(&error, "the migration \"first\" has failed");
        assert_has(&error, "a bad row");
    });
}

#[test]
fn errors_show_the_difference_and_a_remedy_of_the_library() {
    #[derive(Deserialize)]
    #[expect(dead_code, reason = "only its fields are looked at")]
    struct Renamed {
        id: u64,
        name: String,
        telephone: Option<String>,
    }
    run(async {
        let db = Embedded::start(|node| node);
        first_version(&db).await;
        let by_name =
            SpaceSchema::of(FIRST).unique_index("phone", [Part::new("name").case_insensitive()]);
        let difference = "index 'phone' is on (phone: string, name: string), not unique on (name: string by unicode_ci)";
        for (space, text) in [
            (by_name, difference),
            (SpaceSchema::of(Space::<Renamed>::new("guests")), "'phone', which the struct lacks"),
            (SpaceSchema::new(FIRST).optional("id", Type::Unsigned), "is in the primary key"),
            (guests(FIRST).synchronous(), "by declaring the space in a migration"),
        ] {
            let error = db.declare(&only(space.primary_key(["id"]))).await.unwrap_err();
            assert_has(format!("{error:?}"), text);
            assert_has(error.to_string(), "Handle::once");
        }
        assert_has(
            db.declare(&only(SpaceSchema::of(NOTES))).await.unwrap_err().to_string(),
            "SpaceSchema::new",
        );

        db.once("sync", |transaction| transaction.declare(&only(guests(FIRST).synchronous())))
            .await
            .unwrap();
        assert_has(db.delete(FIRST, 1).await.unwrap_err().to_string(), "call Handle::promote");

        // This is how `main` prints what it returns.
        let taken = Node::builder().data_dir(db.folder.path()).start().unwrap_err();
        assert_eq!(format!("{taken:?}"), taken.to_string());
        let unknown = lycosa::Config::default().set("read_onyl", "true").unwrap_err();
        assert_eq!(format!("{unknown:?}"), unknown.to_string());
    });
}

#[test]
fn an_upgrade_lets_rows_expire_and_only_a_migration_changes_the_field() {
    #[derive(Serialize, Deserialize)]
    struct Session {
        id: u64,
        until: Option<SystemTime>,
        seen: u64,
    }
    const SESSIONS: Space<Session> = Space::new("sessions");
    let sessions = || SpaceSchema::of(SESSIONS).primary_key(["id"]);
    run(async {
        let db = Embedded::start(|node| node);
        db.declare(&only(sessions())).await.unwrap();
        for (id, until) in [(1, Some(UNIX_EPOCH)), (2, None)] {
            db.insert(SESSIONS, &Session { id, until, seen: 1 }).await.unwrap();
        }
        let error = db.declare(&only(sessions().expire_by("untl"))).await.unwrap_err();
        assert_has(error.to_string(), "'untl'");
        let error =
            db.declare(&only(sessions().auto_increment().expire_by("id"))).await.unwrap_err();
        assert_has(error.to_string(), "would expire at once");

        db.declare(&only(sessions().expire_by("until"))).await.unwrap();
        wait_until("the first row to go", || db.count(SESSIONS).unwrap() == 1);
        // The old program changes nothing.
        db.declare(&only(sessions())).await.unwrap();
        let by_seen = only(sessions().expire_by("seen"));
        let error = db.declare(&by_seen).await.unwrap_err();
        assert_has(error.to_string(), "its rows expire by 'until', not by 'seen'");

        db.once("expire by seen", move |transaction| transaction.declare(&by_seen)).await.unwrap();
        wait_until("the second row to go", || db.count(SESSIONS).unwrap() == 0);
    });
}

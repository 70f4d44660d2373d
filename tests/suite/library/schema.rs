//! Declaring a schema, and migrating.

use lycosa::Client;
use lycosa::schema::{Grant, Part, User};

use super::*;
use crate::support::server::Program;
use crate::support::{Server, assert_has, json};

type Tagged = (Option<u64>, String, Option<Vec<String>>);
const TAGGED: Space<Tagged> = Space::new("tagged");

fn rich() -> Schema {
    let tagged = SpaceSchema::new(TAGGED)
        .field("id", Type::Unsigned)
        .field("name", Type::String)
        .field("tags", Type::Array)
        .primary_key(["id"])
        .auto_increment()
        .unique_index("name", [Part::new("name").case_insensitive()])
        .index("tag", [Part::path("tags", "[*]", Type::String)]);
    let guide = User::new("guide")
        .password("first")
        .grant(Grant::read(SPIDERS))
        .grant(Grant::read_write(TAGGED));
    schema()
        .space(tagged)
        .space(notes("own").local())
        .space(notes("brief").temporary())
        .user(guide.grant(Grant::call("greet")))
}

async fn check_rich(address: &str) {
    let guide = Client::connect([format!("guide:first@{address}")]).await.unwrap();
    let row = guide
        .insert(TAGGED, &(None, "Émile".into(), Some(vec!["a".into(), "b".into()])))
        .await
        .unwrap()
        .row()
        .unwrap();
    assert_eq!(row.as_ref().unwrap().0, Some(1));
    assert_eq!(guide.get(TAGGED.index("name"), "EMILE").await.unwrap(), row);
    assert_eq!(guide.select(TAGGED.index("tag").matching("b")).await.unwrap(), [row.unwrap()]);
    assert_eq!(guide.select(SPIDERS).await.unwrap(), []);
    assert_eq!(kind(guide.insert(SPIDERS, &spider(1)).await), ErrorKind::AccessDenied);
    assert_eq!(kind(guide.select(NOTES).await), ErrorKind::NoSuchSpace);
}

/// On a server through the client, and on an embedded master whose rows that kind of server must apply.
pub fn a_declared_schema_works_and_declaring_it_again_writes_nothing(program: Program) {
    run(async {
        let server = Server::new(program.clone()).started();
        let client = Client::connect([server.uri()]).await.unwrap();
        let schema = rich();
        tokio::try_join!(client.declare(&schema), client.declare(&schema)).unwrap();
        let before = client.position().await.unwrap();
        client.declare(&schema).await.unwrap();
        assert_eq!(client.position().await.unwrap(), before);
        check_rich(&server.address).await;

        let db = Embedded::start(|node| node);
        db.ready().await.unwrap();
        let replica = Server::new(program).with("replication", [db.uri()]).started();
        db.declare(&rich()).await.unwrap();
        check_rich(&db.node.addresses()[0]).await;
        let migrate = |transaction: &mut lycosa::Transaction| {
            transaction.insert(SPIDERS, &spider(1))?;
            transaction.drop_index(BY_GENUS)?;
            transaction.truncate(NOTES)?;
            transaction.drop_space(TAGGED)
        };
        db.once("tidy", migrate).await.unwrap();
        db.declare(&rich()).await.unwrap();
        let lsn = db.position().unwrap().lsns().next().unwrap().1;
        crate::support::wait_until("the replica", || {
            assert_ne!(replica.link(1)["upstream"]["status"], "stopped", "{}", replica.link(1));
            replica.vclock().get("1") == Some(&lsn)
        });
        assert_eq!(replica.client().select(272, 0, 0, json!(["oncetidy"])).unwrap().len(), 1);
    });
}

#[test]
fn on_lycosa_a_declared_schema_works_and_declaring_it_again_writes_nothing() {
    a_declared_schema_works_and_declaring_it_again_writes_nothing(Program::Lycosa);
}

#[test]
fn a_declaration_adds_what_is_missing_and_refuses_what_differs_before_it_writes() {
    run(async {
        let db = Embedded::master(|node| node).await;
        db.insert(NOTES, &(1, "same".into())).await.unwrap();
        db.insert(NOTES, &(2, "same".into())).await.unwrap();
        let grown = notes("notes").optional("stars", Type::Unsigned).index("stars", ["stars"]);
        db.declare(&Schema::new().space(grown).user(User::new("admin").password("changed")))
            .await
            .unwrap();
        db.declare(&schema()).await.unwrap();
        assert_eq!(db.count(NOTES.index("stars")).unwrap(), 2);
        Client::connect([format!("admin:changed@{}", db.node.addresses()[0])]).await.unwrap();

        let (before, bare) =
            (db.position().unwrap(), || SpaceSchema::new(NOTES).field("id", Type::Unsigned));
        for (space, expected, text) in [
            (
                bare().field("text", Type::Map).primary_key(["id"]),
                ErrorKind::SchemaMismatch,
                "field 2 is 'text' of type string",
            ),
            (notes("notes").primary_key(["text"]), ErrorKind::SchemaMismatch, "index 'primary'"),
            (notes("notes").index("stars", ["text"]), ErrorKind::SchemaMismatch, "index 'stars'"),
            (notes("notes").local(), ErrorKind::SchemaMismatch, "it is replicated, not local"),
            (bare(), ErrorKind::Invalid, "needs a primary_key"),
            (
                notes("new").index("x", ["txet"]),
                ErrorKind::Invalid,
                "'txet', which is not declared",
            ),
            (notes("new").primary_key([""; 0]), ErrorKind::Invalid, "part count must be positive"),
        ] {
            let error =
                db.declare(&Schema::new().space(notes("first")).space(space)).await.unwrap_err();
            assert_has(error.to_string(), text);
            assert_eq!((error.kind(), db.position().unwrap()), (expected, before.clone()));
        }
        let unique = Schema::new().space(notes("notes").unique_index("text", ["text"]));
        assert_eq!(kind(db.declare(&unique).await), ErrorKind::DuplicateKey);
    });
}

#[test]
fn declaring_again_does_not_enable_a_user_that_an_operator_has_disabled() {
    run(async {
        let (db, users) = (
            Embedded::start(|node| node),
            Schema::new().user(User::new("guide").password("first")),
        );
        db.declare(&users).await.unwrap();
        db.delete(Space::<()>::new("_priv"), (32, "universe", 0)).await.unwrap().tuple().unwrap();
        db.declare(&users).await.unwrap();
        assert_eq!(
            kind(Client::connect([format!("guide:first@{}", db.node.addresses()[0])]).await),
            ErrorKind::AccessDenied
        );
    });
}

#[test]
fn a_migration_runs_once_in_the_replica_set_and_a_failed_one_may_run_again() {
    run(async {
        let master = Embedded::start(|node| node);
        master.ready().await.unwrap();
        let follow = |node: Builder| node.replication([master.uri()]).option("read_only", true);
        let replica = Embedded::start(follow);
        replica.caught_up().await.unwrap();
        let set_up = async |db: &Handle| {
            db.declare(&schema()).await.unwrap();
            db.once("seed", |transaction| transaction.insert(SPIDERS, &spider(1)).map(|_| "ran"))
                .await
                .unwrap()
        };
        assert_eq!(
            kind(master.once::<()>("seed", |_| Err(lycosa::Error::abort("not yet"))).await),
            ErrorKind::Aborted
        );
        assert_eq!(tokio::join!(set_up(&replica), set_up(&master)), (None, Some("ran")));
        assert_eq!(replica.count(SPIDERS).unwrap(), 1);

        let master = master.restart(|node| node).await;
        replica.configure("replication_connect_timeout", 0.05).await.unwrap();
        while replica.status().links[0].state == lycosa::LinkState::Follow {
            tokio::task::yield_now().await;
        }
        assert_has(
            replica.once("other", |_| Ok(())).await.unwrap_err().to_string(),
            "no peer has sent the migration \"other\"",
        );
        assert_eq!(set_up(&master).await, None);
    });
}

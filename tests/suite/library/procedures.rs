//! Rust closures that clients call.

use lycosa::schema::{Grant, User};
use lycosa::{Client, Error, Transaction};

use super::*;
use crate::support::{self, assert_has, json};

const SECRETS: Space<(u64, String)> = Space::new("secrets");

async fn node_with_procedures() -> Embedded {
    let hatch = |transaction: &mut Transaction, (id, fate): (u64, Option<String>)| {
        transaction.insert(SPIDERS, &spider(id))?;
        match fate.as_deref() {
            Some("panic") => panic!("an egg\nburst"),
            Some(reason) => Err(Error::abort(reason)),
            None => Ok(spider(id)),
        }
    };
    let db = Embedded::master(|node| {
        node.procedure("hatch", hatch).procedure("census", |transaction, ()| {
            Ok((transaction.user().to_owned(), transaction.count(SPIDERS)?))
        })
    })
    .await;
    let user = |name| User::new(name).password("secret").grant(Grant::call("census"));
    let users = Schema::new()
        .user(user("counter").grant(Grant::read(SPIDERS)).grant(Grant::call("hatch")))
        .user(user("blind"))
        .user(user("breeder").grant(Grant::read_write(SPIDERS)));
    db.declare(&users).await.unwrap();
    db
}

#[test]
fn a_procedure_that_fails_or_panics_is_undone_and_the_calls_beside_it_succeed() {
    let db = run(node_with_procedures());
    let mut client = support::Client::connect(&db.node.addresses()[0]).unwrap();
    client.log_in("admin", PASSWORD).unwrap();
    let arguments = [
        json!([1]),
        json!([2, "panic"]),
        json!([3, "too cold"]),
        json!(["four"]),
        json!([1]),
        json!([6, null]),
    ];
    let outcomes = client.pipeline(
        arguments.map(|arguments| (support::client::CALL, json!({"34": "hatch", "33": arguments}))),
    );
    assert_eq!(outcomes[0], Ok(json!([spider(1)])));
    let codes = outcomes.iter().map(|outcome| outcome.as_ref().err().map(|(code, _)| *code));
    assert_eq!(Vec::from_iter(codes), [None, Some(102), Some(32), Some(1), Some(3), None]);
    assert_has(
        &outcomes[1].as_ref().unwrap_err().1,
        "the procedure 'hatch' panicked, and was undone: an egg",
    );
    assert_eq!(outcomes[2].as_ref().unwrap_err().1, "too cold");
    assert_eq!(db.select(SPIDERS).unwrap(), [spider(1), spider(6)]);
}

#[test]
fn a_call_needs_the_right_to_call_and_runs_with_the_callers_rights() {
    run(async {
        let db = node_with_procedures().await;
        let client =
            |login: &str| Client::new([format!("{login}{}", db.node.addresses()[0])]).unwrap();
        let (counter, breeder) = (client("counter:secret@"), client("breeder:secret@"));
        assert_eq!(
            counter.call::<(String, u32)>("census", ()).await.unwrap(),
            ("counter".into(), 0)
        );
        let refusal = async |client: &Client, name| {
            client.call::<Spider>(name, (1,)).await.unwrap_err().to_string()
        };
        assert_has(refusal(&counter, "hatch").await, "Write access to space 'spiders' is denied");
        assert_has(
            refusal(&breeder, "hatch").await,
            "Execute access to function 'hatch' is denied",
        );
        assert_has(
            refusal(&client("blind:secret@"), "census").await,
            "Read access to space 'spiders' is denied",
        );
        assert_has(refusal(&client(""), "census").await, "is denied for user 'guest'");

        let admin = Client::connect([db.uri()]).await.unwrap();
        assert_eq!(kind(admin.call::<()>("moult", ()).await), ErrorKind::NoSuchProcedure);
        assert_eq!(
            kind(admin.begin().await.unwrap().call::<Spider>("hatch", (1,)).await),
            ErrorKind::Unsupported
        );
        db.configure("read_only", true).await.unwrap();
        assert_eq!(kind(admin.call_any::<Spider>("hatch", (1,)).await), ErrorKind::ReadOnly);
        assert_eq!(admin.call_any::<(String, u32)>("census", ()).await.unwrap().1, 0);
    });
}

#[test]
fn the_error_of_a_procedure_shows_no_row_that_is_never_confirmed() {
    let db = run(async {
        let db = Embedded::master(|node| {
            node.procedure("peek", |transaction, ()| -> lycosa::Result<()> {
                Err(Error::abort(format!("found {:?}", transaction.get(SECRETS, 1)?)))
            })
        })
        .await;
        db.declare(&Schema::new().space(notes("secrets").synchronous())).await.unwrap();
        db.promote().await.unwrap();
        db.configure("replication_synchro_timeout", 0.2).await.unwrap();
        db.configure("replication_synchro_quorum", 2).await.unwrap();
        db
    });
    let mut client = support::Client::connect(&db.node.addresses()[0]).unwrap();
    client.log_in("admin", PASSWORD).unwrap();
    let outcomes = client.pipeline(
        [("box.space.secrets:insert", json!([[1, "unconfirmed"]])), ("peek", json!([]))]
            .map(|(name, arguments)| (support::client::CALL, json!({"34": name, "33": arguments}))),
    );
    for outcome in outcomes {
        assert!(!outcome.unwrap_err().1.contains("\"unconfirmed\""));
    }
}

#[test]
fn a_procedure_that_is_called_in_read_mode_writes_nothing() {
    run(async {
        let address = support::server::unused_address();
        let member = json!({"uri": format!("storage:secret@{address}"), "master": true});
        let sharding = json!({"a": {"replicas": {"a1": member}}});
        let folder = tempfile::tempdir().unwrap();
        let node = Node::builder().data_dir(folder.path()).sharding(&sharding, "a1");
        let node = node.procedure("hatch", |transaction, ()| {
            transaction.insert(SPIDERS, &spider(1)).map(drop)
        });
        let node = node.admin_password(PASSWORD).start().unwrap();
        node.handle().declare(&schema()).await.unwrap();
        let mut client = support::Client::connect(&address).unwrap();
        client.log_in("admin", PASSWORD).unwrap();
        support::wait_until("a bucket", || {
            client.call("vshard.storage.bucket_force_create", json!([1])) == Ok(json!(true))
        });
        let mut call = |mode| {
            let body = json!({"34": "vshard.storage.call", "33": [1, mode, "hatch", []]});
            client.request(support::client::CALL, body).unwrap()
        };
        assert_has(call("read")[1]["message"].to_string(), "may not write");
        assert_eq!(call("write")[0], true);
    });
}

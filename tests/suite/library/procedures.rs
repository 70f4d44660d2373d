//! Rust closures that clients call.

use lycosa::schema::{Grant, User};
use lycosa::{Client, Error, Transaction};

use super::*;
use crate::support::{self, assert_has, json};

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

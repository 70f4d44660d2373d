//! The async client.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use lycosa::values::{Decimal, Uuid};
use lycosa::{Client, Subscription, Update};

use super::*;
use crate::support::proxy::Proxy;
use crate::support::server::{Program, unused_address};
use crate::support::{Server, assert_has, json, wait_until};

async fn connected(server: &Server) -> Client {
    let client = Client::connect([server.uri()]).await.unwrap().with_timeout(TIMEOUT);
    client.declare(&schema()).await.unwrap();
    client
}

pub fn the_client_pipelines_the_same_reads_and_writes_as_an_embedded_node(program: Program) {
    run(async {
        let server = Server::new(program).started();
        let (client, rows) =
            (connected(&server).await, Vec::from_iter((0..600).map(|id| spider(2 * id))));
        try_join_all(rows.iter().map(|row| client.insert(SPIDERS, row))).await.unwrap();
        super::typed::check_ranges(async |query| client.select(query).await.unwrap()).await;
        try_join_all(
            (0..5000).map(|_| client.update(BY_NAME, "spider 2", Update::new().add("legs", 1))),
        )
        .await
        .unwrap();
        client.upsert(SPIDERS, &spider(2), Update::new().subtract(3, 8)).await.unwrap();
        assert_eq!(client.delete(SPIDERS, 2).await.unwrap().row().unwrap().unwrap().legs, 5000);
        assert_eq!(client.get(SPIDERS, 2).await.unwrap(), None);
        assert_eq!(kind(client.insert(SPIDERS, &spider(0)).await), ErrorKind::DuplicateKey);
        assert_eq!(kind(client.get(BY_GENUS, "genus 0").await), ErrorKind::Invalid);
        assert_eq!(kind(client.get(SPIDERS.index("age"), 1).await), ErrorKind::NoSuchIndex);
        assert_eq!(
            client.call::<serde_json::Value>("box.space.spiders:len", ()).await.unwrap(),
            599
        );

        // Another client gives the name to another space.
        server.client().update(280, json!([513]), json!([["=", 2, "old notes"]])).unwrap();
        let prices = SpaceSchema::new("notes")
            .field("id", Type::Uuid)
            .field("price", Type::Decimal)
            .primary_key(["id"]);
        Client::new([server.uri()]).unwrap().declare(&Schema::new().space(prices)).await.unwrap();
        let (prices, row) =
            (Space::new("notes"), (Uuid::random(), "2.70".parse::<Decimal>().unwrap()));
        client.insert(prices, &row).await.unwrap();
        let raised = client.update(prices, row.0, Update::new().add("price", row.1)).await.unwrap();
        assert_eq!(raised.row().unwrap().unwrap().1.to_string(), "5.40");
    });
}

/// And so does an embedded replica, which can wait for the client's writes.
pub fn the_clients_stream_keeps_a_copy_through_a_restart_of_its_server(program: Program) {
    run(async {
        let (mut server, mut random) =
            (Server::new(program).started(), fastrand::Rng::with_seed(6));
        let client = connected(&server).await;
        try_join_all(
            (0..3000).map(spider).collect::<Vec<_>>().iter().map(|row| client.insert(SPIDERS, row)),
        )
        .await
        .unwrap();
        let replica = Embedded::start(|node| {
            node.replication([server.uri()]).anonymous().in_memory().only([SPIDERS])
        });
        replica.caught_up().await.unwrap();
        let start = Subscription::with_content().space(SPIDERS);
        let mut streams =
            [client.changes(start.clone()).await.unwrap(), replica.changes(start).unwrap()]
                .map(|changes| (Copy::default(), changes));
        for _ in 0..2 {
            client.replace(NOTES, &(1, "left out".into())).await.unwrap();
            join_all((0..500).map(|_| client.write(random_write(&mut random)))).await;
            let goal =
                client.replace(SPIDERS, &spider(99)).await.unwrap().position().await.unwrap();
            let expected = client.select(SPIDERS).await.unwrap();
            replica.wait_for(&goal).await.unwrap();
            assert_eq!(replica.select(SPIDERS).unwrap(), expected);
            for (copy, changes) in &mut streams {
                copy.follow(changes, &goal).await;
                assert_eq!((copy.rows(SPIDERS), copy.rows(NOTES)), (expected.clone(), vec![]));
            }
            server.kill();
            server.start();
            // The first request after a restart could otherwise be a write on the dead connection.
            client.position().await.unwrap();
        }
        assert_has(replica.get(NOTES, 1).unwrap_err().to_string(), "not in replication_spaces");
    });
}

#[test]
fn on_lycosa_the_client_pipelines_the_same_reads_and_writes_as_an_embedded_node() {
    the_client_pipelines_the_same_reads_and_writes_as_an_embedded_node(Program::Lycosa);
}

#[test]
fn on_lycosa_the_clients_stream_keeps_a_copy_through_a_restart_of_its_server() {
    the_clients_stream_keeps_a_copy_through_a_restart_of_its_server(Program::Lycosa);
}

#[test]
fn writes_find_the_writable_member_and_reads_go_on_while_there_is_none() {
    run(async {
        let mut first = Server::lycosa().started();
        let mut second = Server::lycosa().with("read_only", true).following(&[&first]).started();
        first.configure("replication", second.uri());
        let client = Client::connect([unused_address(), second.uri(), first.uri()])
            .await
            .unwrap()
            .with_timeout(TIMEOUT);
        client.declare(&schema()).await.unwrap();
        let write =
            async |id| client.insert(SPIDERS, &spider(id)).await.unwrap().position().await.unwrap();
        assert_eq!(write(1).await.lsns().count(), 1);
        wait_until("the replica", || second.vclock() == first.vclock());

        first.configure("read_only", true);
        let hasty = client
            .with_timeout(Duration::from_secs(2))
            .insert(SPIDERS, &spider(2))
            .await
            .unwrap_err();
        assert_eq!(hasty.kind(), ErrorKind::ReadOnly, "{hasty}");
        assert!(!hasty.to_string().contains(PASSWORD));
        first.kill();
        let (position, ()) = tokio::join!(write(2), async {
            assert_eq!(client.select(SPIDERS).await.unwrap(), [spider(1)]);
            second.configure("read_only", false);
        });
        // The record of the takeover may come first.
        assert!(matches!(position.lsns().last(), Some((2, 1 | 2))), "{position}");

        let stranger = Client::connect([format!("admin:wrong@{}", second.address)]).await;
        assert_eq!(kind(stranger), ErrorKind::AccessDenied);
        assert_eq!(
            [kind(Client::new(["host"])), kind(Client::new([""; 0]))],
            [ErrorKind::Invalid; 2]
        );
        second.kill();
        assert_eq!(
            kind(client.with_timeout(Duration::from_millis(300)).get(SPIDERS, 1).await),
            ErrorKind::Unavailable
        );
    });
}

#[test]
fn a_write_whose_answer_is_lost_is_reported_as_unknown_and_not_sent_again() {
    let db = run(Embedded::master(|node| node));
    let (runtime, proxy) = (actix::System::new(), Proxy::to_address(&db.node.addresses()[0]));
    let client = Client::new([format!("admin:{PASSWORD}@{}", proxy.address)]).unwrap();
    runtime.block_on(client.insert(SPIDERS, &spider(1))).unwrap();
    let (held, hasty) = (proxy.hold(), client.with_timeout(Duration::from_millis(300)));
    assert_eq!(
        kind(runtime.block_on(hasty.update(SPIDERS, 1, Update::new().add("legs", 1)))),
        ErrorKind::OutcomeUnknown
    );
    drop(held);
    assert_eq!(runtime.block_on(client.get(SPIDERS, 1)).unwrap().unwrap().legs, 9);
}

#[test]
fn a_clients_transaction_commits_whole_or_conflicts_and_is_undone_when_dropped() {
    run(async {
        let db = Embedded::master(|node| node).await;
        let client = Client::connect([db.uri()]).await.unwrap();
        fill(&db, 0..1).await;
        let copy_to = async |id| {
            let transaction = client.begin().await.unwrap();
            let legs = transaction.get(SPIDERS, 0).await.unwrap().unwrap().legs;
            transaction.insert(SPIDERS, &Spider { legs, ..spider(id) }).await.unwrap();
            transaction
        };
        drop(copy_to(1).await);
        let (early, late) = (copy_to(2).await, copy_to(3).await);
        assert_eq!(client.select(SPIDERS).await.unwrap().len(), 1);
        let stray = Client::clone(&early);
        early.commit().await.unwrap();
        assert_eq!(kind(stray.delete(SPIDERS, 2).await), ErrorKind::Invalid);
        db.delete(SPIDERS, 0).await.unwrap();
        assert_eq!(kind(late.commit().await), ErrorKind::Conflict);
        assert_eq!(db.select(SPIDERS).unwrap(), [spider(2)]);
    });
}

#[test]
fn a_clients_stream_reports_a_refusal_though_another_address_is_down() {
    run(async {
        let db = Embedded::master(|node| node).await;
        let client =
            Client::new([db.uri(), unused_address()]).unwrap().with_timeout(Duration::from_secs(2));
        let mut changes =
            client.changes(Subscription::after("1:999".parse().unwrap())).await.unwrap();
        assert_eq!(kind(changes.recv().await), ErrorKind::ForeignPosition);
    });
}

pub fn a_lua_function_runs_once_and_what_it_pushes_is_not_its_result(program: Program) {
    let server = Server::new(program).started();
    server.client().eval(
        "rawset(_G, 'calls', 0)
         rawset(_G, 'refuse', function() calls = calls + 1 box.error(box.error.LOADING) end)
         rawset(_G, 'count', function() box.session.push(-1) return calls end)",
    );
    run(async {
        let client = Client::connect([server.uri()]).await.unwrap();
        assert_eq!(kind(client.call::<()>("refuse", ()).await), ErrorKind::OutcomeUnknown);
        assert_eq!(client.call::<i64>("count", ()).await.unwrap(), 1);
    });
}

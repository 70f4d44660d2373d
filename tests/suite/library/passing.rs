//! Writing on any member, and what happens to that when the leader changes.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{join_all, try_join_all};
use lycosa::schema::{Grant, User};
use lycosa::{Client, Error, LinkState, NodeEvent, Transaction, Update, Write};
use rustix::process::Signal;

use super::*;
use crate::support::proxy::Proxy;
use crate::support::server::{Program, mesh, unused_address};
use crate::support::{Server, assert_has, json, wait_until};

#[derive(Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[error("it has only {0} legs")]
struct TooFew(i64);

/// It has the same form as the other.
#[derive(Debug, PartialEq, Deserialize)]
struct TooMany(i64);

fn pluck(transaction: &mut Transaction, (id, count): (u64, i64)) -> lycosa::Result<i64> {
    let legs = transaction.get(SPIDERS, id)?.map_or(0, |spider| spider.legs);
    if legs < count {
        return Err(Error::abort_with(TooFew(legs)));
    }
    transaction.update(SPIDERS, id, Update::new().subtract("legs", count)).map(|_| legs - count)
}

/// Gives three candidates, whose links log in as a user with the role `replication` alone. The leader is the first.
pub async fn trio() -> [Embedded; 3] {
    let addresses = [(); 3].map(|()| unused_address());
    let mut nodes =
        addresses.each_ref().map(|own| Embedded::start(|node| member(node, own, &addresses)));
    let has_leader = async |node: &Embedded| {
        node.caught_up().await.unwrap();
        let mut events = node.events();
        while node.status().leader.is_none()
            || node.status().links.iter().any(|it| it.state != LinkState::Follow)
        {
            events.next().await;
        }
    };
    join_all(nodes.iter().map(has_leader)).await;
    let leader = nodes[0].status().leader.unwrap().uuid;
    nodes.sort_by_key(|node| node.instance_uuid() != leader);
    nodes
}

fn member(node: Builder, own: &str, all: &[String]) -> Builder {
    let credentials = json!({"users": {"repl": {"password": "first", "roles": ["replication"]}}});
    node.listen(own)
        .replication(all.iter().map(|address| format!("repl:first@{address}")))
        .option("credentials", credentials)
        .option("election_mode", "candidate")
        .procedure("pluck", pluck)
}

#[test]
fn a_follower_passes_writes_and_calls_to_the_leader_and_shows_them_when_it_returns() {
    run(async {
        let [leader, follower, other] = &trio().await;
        let schema = schema();
        try_join_all([leader, follower, other].map(|node| node.declare(&schema))).await.unwrap();
        for id in 0..20 {
            let written = follower.insert(SPIDERS, &spider(id)).await.unwrap();
            assert_eq!(follower.get(SPIDERS, id).unwrap(), Some(spider(id)));
            assert_eq!(written.row().unwrap(), Some(spider(id)));
            assert!(follower.position().unwrap().covers(written.position()));
            assert_eq!(kind(other.insert(SPIDERS, &spider(id)).await), ErrorKind::DuplicateKey);
            assert_eq!(other.get(SPIDERS, id).unwrap(), Some(spider(id)));
        }
        for (node, left) in [(leader, 7), (follower, 6), (other, 5)] {
            assert_eq!(node.call::<i64>("pluck", (1, 1)).await.unwrap().0, left);
            assert_eq!(node.get(SPIDERS, 1).unwrap().unwrap().legs, left);
            let refusal = node.call::<i64>("pluck", (1, 9)).await.unwrap_err();
            assert_eq!(
                (refusal.cause_as(), refusal.cause_as::<TooMany>()),
                (Some(TooFew(left)), None)
            );
            assert_eq!(kind(node.call::<()>("box.snapshot", ()).await), ErrorKind::NoSuchProcedure);
            assert_eq!(node.status().leader.unwrap().uuid, leader.instance_uuid());
            assert_eq!(node.status().term, leader.status().term);
        }
        let client = Client::connect([other.uri()]).await.unwrap();
        assert_eq!(
            client.call::<i64>("pluck", (1, 9)).await.unwrap_err().cause_as(),
            Some(TooFew(5))
        );

        let writes: actix::Recipient<Write<Spider>> = follower.recipient();
        let set = |legs| writes.send(Write::update(SPIDERS, 2, Update::new().set("legs", legs)));
        assert!(try_join_all((0..30).map(set)).await.unwrap().iter().all(Result::is_ok));
        assert_eq!(follower.get(SPIDERS, 2).unwrap().unwrap().legs, 29);

        assert_eq!(kind(follower.local().delete(SPIDERS, 2).await), ErrorKind::ReadOnly);
        assert_has(follower.transaction(|_| Ok(())).await.unwrap_err().to_string(), "Handle::call");

        // The links' user gains nothing by this, and owns nothing that was declared over a link.
        follower.declare(&Schema::new().space(notes("more"))).await.unwrap();
        let repl =
            Client::connect([format!("repl:first@{}", leader.node.addresses()[0])]).await.unwrap();
        let guess =
            (follower.instance_uuid().to_string(), serde_bytes::ByteArray::new([0; 32]), false);
        let refusal = repl.call_any::<bool>("box.authenticate_peer", guess).await.unwrap_err();
        assert_has(refusal.to_string(), "once it follows that");
        assert_eq!(kind(repl.insert(Space::new("more"), &(1, "a")).await), ErrorKind::AccessDenied);
    });
}

#[test]
fn passed_writes_outlast_a_handover_and_a_stop_of_the_leader_and_each_runs_once() {
    run(async {
        let [leader, follower, other] = trio().await;
        follower.declare(&schema()).await.unwrap();
        follower.insert(SPIDERS, &Spider { legs: 0, ..spider(1) }).await.unwrap();
        let (term, mut events) = (follower.status().term, follower.events());
        let (done, unknown, is_over) =
            (std::cell::Cell::new(0), std::cell::Cell::new(0), std::cell::Cell::new(false));
        let count = async |by_call: bool| {
            while !is_over.get() {
                let outcome = match by_call {
                    true => follower.call::<i64>("pluck", (1, -1)).await.map(drop),
                    false => {
                        follower.update(SPIDERS, 1, Update::new().add("legs", 1)).await.map(drop)
                    }
                };
                match outcome {
                    Ok(()) => done.set(done.get() + 1),
                    Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {
                        unknown.set(unknown.get() + 1)
                    }
                    Err(error) => panic!("{error}"),
                }
            }
        };
        let progress = async || {
            let goal = done.get() + 20;
            while done.get() < goal {
                tokio::task::yield_now().await;
            }
        };
        let operate = async {
            progress().await;
            other.promote().await.unwrap();
            progress().await;
            other.node.stop().await.unwrap();
            progress().await;
            is_over.set(true);
        };
        tokio::join!(count(true), count(false), operate);
        let legs = leader.linearizable_view().await.unwrap().get(SPIDERS, 1).unwrap().unwrap().legs;
        assert!(
            (done.get()..=done.get() + unknown.get()).contains(&legs),
            "{legs} after {done:?} and {unknown:?}"
        );
        while !matches!(events.next().await.unwrap(), NodeEvent::Leader { leader: Some(_), term: now, .. } if now >= term + 2)
        {
        }

        leader.node.stop().await.unwrap();
        let hasty = follower.with_timeout(Duration::from_millis(100));
        let refusal = loop {
            match hasty.delete(SPIDERS, 9).await {
                Err(error) if error.kind() == ErrorKind::ReadOnly => break error,
                _ => {}
            }
        };
        assert_has(refusal.to_string(), "no leader has taken it within 100ms");
    });
}

#[test]
fn a_write_that_is_passed_to_a_stuck_leader_ends_as_unknown_and_the_next_reaches_its_successor() {
    run(async {
        let [leader, follower, _other] = &trio().await;
        // The connection's own pings would take longer than the test may.
        let follower = follower.with_timeout(100 * TIMEOUT);
        leader.declare(&schema()).await.unwrap();
        follower.wait_for(&leader.position().unwrap()).await.unwrap();
        follower.insert(SPIDERS, &spider(1)).await.unwrap();
        let ((release, released), (enter, entered)) =
            (std::sync::mpsc::channel::<()>(), tokio::sync::oneshot::channel());
        let stuck = leader.transaction(move |_| Ok((enter.send(()), released.recv())));
        let write = async {
            entered.await.unwrap();
            assert_eq!(kind(follower.insert(SPIDERS, &spider(2)).await), ErrorKind::OutcomeUnknown);
            follower.insert(SPIDERS, &spider(3)).await.unwrap();
            drop(release);
        };
        _ = tokio::join!(stuck, write);
        assert_eq!(follower.select(SPIDERS).unwrap(), [spider(1), spider(3)]);
    });
}

#[test]
fn a_replica_that_its_master_does_not_follow_writes_with_the_rights_of_its_login() {
    run(async {
        let master = Embedded::master(|node| node).await;
        let repl = || User::new("repl").password("first").grant(Grant::role("replication"));
        master.declare(&Schema::new().user(repl())).await.unwrap();
        let address = format!("repl:first@{}", master.node.addresses()[0]);
        let replica =
            Embedded::start(|node| node.replication([&address]).option("read_only", true));
        let denial = replica.insert(SPIDERS, &spider(1)).await.unwrap_err();
        assert_eq!(denial.kind(), ErrorKind::AccessDenied);
        assert_has(
            denial.to_string(),
            "grant that user the right, or let that server follow this node",
        );

        master
            .declare(&Schema::new().user(repl().grant(Grant::read_write(SPIDERS))))
            .await
            .unwrap();
        replica.insert(SPIDERS, &spider(1)).await.unwrap();
        assert_eq!(kind(replica.insert(NOTES, &(1, "a".into())).await), ErrorKind::AccessDenied);

        // It has every right for just as long as the master follows it.
        master.configure("replication", replica.uri()).await.unwrap();
        wait_until("the link", || {
            master.status().links.iter().any(|it| it.state == LinkState::Follow)
        });
        replica.insert(NOTES, &(1, "a".into())).await.unwrap();
        master.configure("replication", "").await.unwrap();
        wait_until("the link to go", || master.status().links.is_empty());
        assert_eq!(kind(replica.insert(NOTES, &(2, "b".into())).await), ErrorKind::AccessDenied);

        let anonymous = Embedded::start(|node| node.replication([master.uri()]).anonymous());
        assert_eq!(kind(anonymous.insert(SPIDERS, &spider(2)).await), ErrorKind::ReadOnly);
    });
}

#[test]
fn a_lone_candidate_awaits_its_election_and_takes_the_writes_of_a_replica_without_elections() {
    run(async {
        let candidate = |node: Builder| node.option("election_mode", "candidate");
        let leader = Embedded::master(candidate).await.restart(candidate).await;
        leader.insert(SPIDERS, &spider(1)).await.unwrap();
        let repl = User::new("repl").password("first").grant(Grant::role("replication"));
        leader.declare(&Schema::new().user(repl.grant(Grant::read_write(SPIDERS)))).await.unwrap();
        let address = format!("repl:first@{}", leader.node.addresses()[0]);
        let replica =
            Embedded::start(|node| node.replication([&address]).option("read_only", true));
        replica.insert(SPIDERS, &spider(2)).await.unwrap();

        // The time limit is for finding a leader, so a write that has spent it behind others is still sent.
        let late = replica.with_timeout(Duration::ZERO).insert(SPIDERS, &spider(3)).await;
        assert_eq!(leader.count(SPIDERS).unwrap(), 3, "{late:?}");
    });
}

#[test]
fn an_actors_writes_keep_their_order_while_its_node_loses_the_lead() {
    const LOG: Space<(Option<u64>, u64)> = Space::new("log");
    run(async {
        let [leader, follower, _other] = &trio().await;
        let log = SpaceSchema::new(LOG).field("id", Type::Unsigned).primary_key(["id"]);
        leader.declare(&Schema::new().space(log.auto_increment())).await.unwrap();
        let (writes, last) = (leader.recipient(), std::cell::Cell::new(u64::MAX));
        let sent = std::cell::Cell::new(0);
        let send = futures_util::stream::iter((0..).take_while(|number| *number < last.get()))
            .map(|number| {
                sent.set(number);
                writes.send(Write::insert(LOG, &(None, number)))
            })
            .buffer_unordered(12)
            .count();
        let hand_over = async {
            while sent.get() < 50 {
                tokio::task::yield_now().await;
            }
            leader.demote().await.unwrap();
            // The third member may notice the resignation first, and does as well for a successor.
            if let Err(refusal) = follower.promote().await {
                assert_has(refusal.to_string(), "was promoted first");
            }
            last.set(sent.get() + 20);
        };
        tokio::join!(send, hand_over);
        let numbers = Vec::from_iter(leader.select(LOG).unwrap().into_iter().map(|row| row.1));
        assert!(numbers.is_sorted_by(|a, b| a < b), "{numbers:?}");
        assert_eq!(numbers.last(), Some(&sent.get()));
    });
}

#[test]
fn the_futures_of_a_handle_can_move_between_threads() {
    run(async {
        let node = Embedded::start(|node| node.procedure("pluck", pluck));
        let db = Handle::clone(&node);
        let work = tokio::spawn(async move {
            db.declare(&schema()).await?;
            db.once("nothing", |_| Ok(())).await?;
            db.insert(SPIDERS, &spider(1)).await?;
            db.call::<i64>("pluck", (1, 1)).await
        });
        assert_eq!(work.await.unwrap().unwrap().0, 7);
    });
}

fn a_passed_write_whose_answer_is_lost_is_not_sent_again(program: Program) {
    let master = Server::new(program).started();
    let proxy = Proxy::to(&master);
    let replica = Embedded::start(|node| node.replication([proxy.uri()]).option("read_only", true));
    let (db, more_legs) = (Handle::clone(&replica), || Update::new().add("legs", 1));
    run(async {
        replica.declare(&schema()).await.unwrap();
        replica.insert(SPIDERS, &spider(1)).await.unwrap();
    });
    let held = proxy.hold();
    let write = std::thread::spawn(move || run(db.update(SPIDERS, 1, more_legs())));
    wait_until("the write", || master.client().tuples(512)[0][3] == 9);
    proxy.cut();
    drop(held);
    proxy.mend();
    assert_eq!(kind(write.join().unwrap()), ErrorKind::OutcomeUnknown);
    assert_eq!(
        run(replica.update(SPIDERS, 1, more_legs())).unwrap().row().unwrap().unwrap().legs,
        10
    );
}

#[test]
fn on_lycosa_a_passed_write_whose_answer_is_lost_is_not_sent_again() {
    a_passed_write_whose_answer_is_lost_is_not_sent_again(Program::Lycosa);
}

#[test]
#[ignore = "needs Debian's tarantool 2.6"]
fn on_tarantool_a_passed_write_whose_answer_is_lost_is_not_sent_again() {
    a_passed_write_whose_answer_is_lost_is_not_sent_again(Program::Tarantool("tarantool".into()));
}

#[test]
fn a_client_repeats_a_call_that_was_refused_before_it_ran() {
    run(async {
        let start = |node: Builder| node.procedure("pluck", pluck);
        let (first, second) = (Embedded::master(start).await, Embedded::master(start).await);
        fill(&second, 1..2).await;
        second.configure("read_only", true).await.unwrap();
        let client = Client::connect([first.uri(), second.uri()]).await.unwrap();
        // The client's runtime does not run meanwhile, so it has heard nothing when it calls.
        std::thread::scope(|scope| {
            scope.spawn(|| {
                run(async {
                    first
                        .configure("read_only", true)
                        .await
                        .and(second.configure("read_only", false).await)
                })
            });
        });
        // The first has no such spider, and would have aborted.
        assert_eq!(client.call::<i64>("pluck", (1, 1)).await.unwrap(), 7);
    });
}

#[test]
fn a_client_leaves_a_leader_that_hangs_as_soon_as_another_is_elected() {
    let server =
        || Server::lycosa().with("election_mode", "candidate").with("replication_timeout", 0.2);
    let [mut a, mut b, mut c] = [(); 3].map(|()| server());
    a.start();
    wait_until("the election", || a.info()["ro"] == false);
    a.client().create_space(crate::support::SPACE, json!({}));
    for follower in [&mut b, &mut c] {
        follower.set("replication", a.uri());
        follower.start();
    }
    mesh([&mut a, &mut b, &mut c]);
    let servers = [&a, &b, &c];
    run(async {
        // Its own pings would take longer than the test may.
        let client = Client::new(servers.map(Server::uri)).unwrap().with_timeout(100 * TIMEOUT);
        client.declare(&schema()).await.unwrap();
        client.insert(SPIDERS, &spider(1)).await.unwrap();
        wait_until("the followers", || servers.iter().all(|it| it.vclock() == a.vclock()));
        let leader = servers.into_iter().find(|server| server.info()["ro"] == false).unwrap();
        leader.signal(Signal::STOP);
        // The signal takes a moment, in which the leader still answers.
        let mut is_replaced = false;
        while !is_replaced {
            is_replaced =
                servers.iter().any(|it| it.address != leader.address && it.info()["ro"] == false);
            assert_eq!(client.get(SPIDERS, 1).await.unwrap(), Some(spider(1)));
        }
        client.insert(SPIDERS, &spider(2)).await.unwrap();
    });
}

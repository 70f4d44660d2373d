//! Interactive transactions on streams.

use crate::support::client::{BEGIN, COMMIT, INSERT, PING, ROLLBACK};
use crate::support::*;

/// A connection on which every request is in one transaction.
fn begun(server: &Server) -> Client {
    let mut client = server.client();
    client.stream = 1;
    client.request(BEGIN, json!({})).unwrap();
    client
}

fn commit(client: &mut Client) -> Result<(), u64> {
    client.request(COMMIT, json!({})).map(drop).map_err(|(code, _)| code)
}

#[test]
fn a_transaction_is_seen_by_nobody_else_until_it_commits_and_then_whole() {
    let mut server = Server::lycosa().with_space();
    let replica = Server::lycosa().following(&[&server]).started();
    let mut client = begun(&server);
    client.fill(1..=3);
    assert_eq!(
        client.insert(SPACE, json!([1])).unwrap_err().0,
        3,
        "and the transaction stays open"
    );
    client.delete(SPACE, json!([2])).unwrap();
    assert_eq!(ids(&client.tuples(SPACE)), [1, 3]);
    assert_eq!(server.tuples().len(), 0);
    client.stream = 2;
    assert_eq!(client.tuples(SPACE).len(), 0, "nor by another stream of its own connection");

    client.stream = 1;
    assert_eq!(commit(&mut client), Ok(()));
    assert_eq!(ids(&converged(&[&server, &replica])), [1, 3]);
    server.kill();
    server.start();
    assert_eq!(ids(&server.tuples()), [1, 3]);
}

#[test]
fn a_rollback_a_disconnect_and_a_timeout_each_leave_nothing() {
    let server = Server::lycosa().with_space();
    let vclock = server.vclock();
    let mut client = begun(&server);
    client.fill([1]);
    client.create_space(600, json!({}));
    client.request(ROLLBACK, json!({})).unwrap();
    begun(&server).fill([2]);

    client.request(BEGIN, json!({"86": 0.05})).unwrap();
    let mut next = 3..;
    let refusal = wait_for("the timeout", || client.insert(SPACE, json!([next.next()])).err());
    assert_eq!((refusal.0, commit(&mut client)), (231, Err(231)));
    assert_eq!((server.tuples().len(), server.vclock()), (0, vclock));
    client.fill([1]);
}

#[test]
fn the_borders_of_a_transaction_are_checked_as_in_tarantool() {
    let server = Server::lycosa().with_space();
    for request in [BEGIN, COMMIT, ROLLBACK] {
        assert_eq!(server.client().request(request, json!({})).unwrap_err().0, 230);
    }
    let mut client = begun(&server);
    assert_eq!(client.request(BEGIN, json!({})).unwrap_err().0, 79);
    client.request(PING, json!({})).unwrap();
    assert_eq!([commit(&mut client), commit(&mut client)], [Ok(()), Ok(())]);
}

#[test]
fn a_lost_update_a_write_skew_and_a_phantom_are_conflicts() {
    let server = Server::lycosa().with_space();
    server.client().fill(1..=2);
    let lost_update = |client: &mut Client, own: u64| {
        _ = client.update(SPACE, json!([1]), json!([[":", 1, 0, 0, own.to_string()]])).unwrap()
    };
    let write_skew = |client: &mut Client, own: u64| {
        assert_eq!(client.tuples(SPACE).len(), 2);
        client.delete(SPACE, json!([own])).unwrap();
    };
    let phantom = |client: &mut Client, own: u64| {
        assert_eq!(client.select(SPACE, 0, 6, json!([100])), Ok(Vec::new()));
        client.fill([100 + own]);
    };
    for anomaly in [lost_update, write_skew, phantom] {
        let mut clients = [begun(&server), begun(&server)];
        (1..).zip(&mut clients).for_each(|(own, client)| anomaly(client, own));
        assert_eq!(commit(&mut clients[0]), Ok(()));
        let (tuples, vclock) = (server.tuples(), server.vclock());
        assert_eq!(commit(&mut clients[1]), Err(97));
        assert_eq!((server.tuples(), server.vclock()), (tuples, vclock));
    }
}

#[test]
fn concurrent_transfers_keep_their_sum() {
    let server = Server::lycosa().with_space();
    (0..4).for_each(|id| _ = server.client().insert(SPACE, json!([id, 100])).unwrap());
    let sum = |client: &mut Client| {
        client.tuples(SPACE).iter().map(|tuple| tuple[1].as_i64().unwrap()).sum::<i64>()
    };
    let transfer = |seed| {
        let (mut client, mut random, mut commits) =
            (begun(&server), fastrand::Rng::with_seed(seed), 0);
        for _ in 0..300 {
            for change in [-1, 1] {
                let id = random.u64(0..4);
                let balance =
                    client.select(SPACE, 0, 0, json!([id])).unwrap()[0][1].as_i64().unwrap();
                client
                    .request(client::REPLACE, json!({"16": SPACE, "33": [id, balance + change]}))
                    .unwrap();
            }
            commits += commit(&mut client).inspect_err(|code| assert_eq!(*code, 97)).iter().count();
            assert_eq!(sum(&mut client), 400);
            client.request(BEGIN, json!({})).unwrap();
        }
        assert!(commits > 0);
    };
    std::thread::scope(|scope| (0..3).for_each(|seed| _ = scope.spawn(move || transfer(seed))));
}

#[test]
fn two_transactions_take_different_values_from_a_sequence_and_both_commit() {
    let mut server = Server::lycosa().with_space();
    server.client().insert(284, json!([1, 1, "ids", 1, 1, 1000, 1, 0, false])).unwrap();
    server.client().insert(340, json!([SPACE, 1, true, 0, ""])).unwrap();
    let mut clients = [begun(&server), begun(&server)];
    let values = clients.each_mut().map(|client| client.insert(SPACE, json!([null])).unwrap());
    assert_eq!(values, [json!([[1]]), json!([[2]])]);
    assert_eq!(clients.each_mut().map(commit), [Ok(()), Ok(())]);
    server.kill();
    server.start();
    assert_eq!(server.client().insert(SPACE, json!([null])), Ok(json!([[3]])));
}

#[test]
fn a_commit_is_refused_if_the_node_has_turned_read_only() {
    let mut server = Server::lycosa().with_space();
    let mut client = begun(&server);
    client.request(INSERT, json!({"16": SPACE, "33": [1]})).unwrap();
    server.configure("read_only", true);
    assert_eq!((commit(&mut client), server.tuples().len()), (Err(7), 0));
}

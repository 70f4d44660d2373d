//! Watching events.

use rustix::process::Signal;

use crate::support::client::{PING, UNWATCH, WATCH, WATCH_ONCE};
use crate::support::*;

/// Watches `key`, which also acknowledges its last event, and waits for the next.
pub fn next_event(client: &mut Client, key: &str) -> Json {
    client.queue(WATCH, json!({"87": key}));
    event(client, key)
}

fn event(client: &mut Client, key: &str) -> Json {
    let frame = client.receive().unwrap();
    assert_eq!((&frame.header["0"], &frame.body["87"]), (&json!(76), &json!(key)));
    frame.body["88"].clone()
}

#[test]
fn a_watcher_gets_the_value_at_once_and_then_only_the_newest_after_it_acknowledges() {
    let mut server = Server::lycosa().started();
    let mut guest = Client::connect(&server.address).unwrap();
    let status = next_event(&mut guest, "box.status");
    assert_eq!(
        status,
        json!({"is_ro": false, "is_ro_cfg": false, "status": "running", "dd_version": "2.11.5"})
    );
    assert_eq!(next_event(&mut guest, "box.id")["id"], 1);
    assert_eq!(next_event(&mut guest, "no.such.key"), Json::Null);
    next_event(&mut guest, "box.schema");

    server.client().create_space(600, json!({}));
    server.client().create_space(601, json!({}));
    let version = guest.exchange(PING, json!({})).unwrap().header["5"].clone();
    assert_eq!(next_event(&mut guest, "box.schema"), json!({"version": version}));

    guest.queue(WATCH, json!({"87": "box.schema"}));
    guest.queue(UNWATCH, json!({"87": "box.schema"}));
    guest.queue(WATCH, json!({"87": "box.status"}));
    guest.request(PING, json!({})).unwrap();
    server.client().create_space(602, json!({}));
    server.configure("read_only", true);
    assert_eq!(event(&mut guest, "box.status")["is_ro"], true);
    assert_eq!(guest.request(WATCH_ONCE, json!({"87": "box.election"})).unwrap()[0]["is_ro"], true);
}

#[test]
fn a_client_that_watches_for_the_shutdown_is_told_and_served_until_it_closes() {
    let mut server = Server::lycosa().with_space();
    let mut client = server.client();
    assert_eq!(next_event(&mut client, "box.shutdown"), Json::Null);
    server.signal(Signal::TERM);
    assert_eq!(next_event(&mut client, "box.shutdown"), true);
    client.fill([1]);
    drop(client);
    assert!(server.wait_for_exit().success());
    server.start();
    assert_eq!(server.tuples().len(), 1);
}

//! Users, roles and privileges.

use crate::support::client::{SUBSCRIBE, password_hash};
use crate::support::*;

const READ: u32 = 1;
const WRITE: u32 = 2;
const EXECUTE: u32 = 4;
const SESSION_AND_USAGE: u32 = 24;
const CREATE: u32 = 32;

/// A new user who may log in and no more, logged in.
fn user(server: &Server, id: u32) -> Client {
    let name = format!("u{id}");
    server
        .client()
        .insert(304, json!([id, 1, name, "user", {"chap-sha1": password_hash("pw")}]))
        .unwrap();
    grant(server, id, "universe", json!(0), SESSION_AND_USAGE);
    grant(server, id, "role", json!(2), EXECUTE);
    let mut client = Client::connect(&server.address).unwrap();
    client.log_in(&name, "pw").unwrap();
    client
}

fn grant(server: &Server, grantee: u32, kind: &str, object: Json, privileges: u32) {
    server
        .client()
        .request(client::REPLACE, json!({"16": 312, "33": [1, grantee, kind, object, privileges]}))
        .unwrap();
}

fn code<T: std::fmt::Debug>(outcome: Result<T, client::Refusal>) -> u64 {
    outcome.unwrap_err().0
}

#[test]
fn a_right_comes_through_nested_roles_and_goes_at_once_when_revoked() {
    let server = Server::lycosa().with_space();
    let (mut admin, mut bob) = (server.client(), user(&server, 32));
    for role in [40, 41] {
        admin.insert(304, json!([role, 1, format!("r{role}"), "role", {}])).unwrap();
    }
    grant(&server, 41, "space", json!(SPACE), READ);
    grant(&server, 40, "role", json!(41), EXECUTE);
    grant(&server, 32, "role", json!(40), EXECUTE);
    assert_eq!(code(admin.insert(312, json!([1, 41, "role", 40, EXECUTE]))), 87);
    assert_eq!((bob.tuples(SPACE).len(), code(bob.insert(SPACE, json!([1])))), (0, 42));

    admin.delete(312, json!([40, "role", 41])).unwrap();
    assert_eq!(code(bob.select(SPACE, 0, 2, json!([]))), 42);
}

#[test]
fn nothing_can_be_dropped_while_grants_name_it_so_its_id_inherits_none() {
    let server = Server::lycosa().with_space();
    let (mut admin, _bob) = (server.client(), user(&server, 32));
    grant(&server, 32, "space", json!(SPACE), READ);
    admin.delete(288, json!([SPACE, 0])).unwrap();
    assert_has(admin.delete(280, json!([SPACE])).unwrap_err().1, "the space has grants");
    assert_has(admin.delete(304, json!([32])).unwrap_err().1, "the user has objects");
    assert_eq!(code(admin.delete(304, json!([0]))), 44);
    assert_eq!(code(admin.insert(312, json!([1, 33, "space", SPACE, READ]))), 45);
    assert_eq!(code(admin.insert(312, json!([1, 32, "space", 600, READ]))), 36);

    for key in [json!([32, "space", SPACE]), json!([32, "universe", 0]), json!([32, "role", 2])] {
        admin.delete(312, key).unwrap();
    }
    admin.delete(280, json!([SPACE])).unwrap();
    admin.delete(304, json!([32])).unwrap();
}

#[test]
fn the_right_to_write_the_system_spaces_is_no_right_to_change_what_they_describe() {
    let server = Server::lycosa().with_space();
    let mut bob = user(&server, 32);
    grant(&server, 32, "universe", json!(0), SESSION_AND_USAGE | READ | WRITE);
    for outcome in [
        bob.insert(312, json!([1, 32, "role", 31, EXECUTE])),
        bob.insert(312, json!([32, 32, "role", 31, EXECUTE])),
        bob.update(312, json!([32, "universe", 0]), json!([["=", 4, 255]])),
        bob.update(304, json!([1]), json!([["=", 4, {"chap-sha1": password_hash("mine")}]])),
        bob.update(280, json!([SPACE]), json!([["=", 1, 32]])),
        bob.delete(288, json!([SPACE, 0])),
        bob.insert(280, json!([600, 32, "mine", "memtx", 0, {}, []])),
    ] {
        assert_eq!(code(outcome), 42);
    }

    grant(&server, 32, "space", json!(""), CREATE);
    bob.insert(280, json!([600, 32, "mine", "memtx", 0, {}, []])).unwrap();
    bob.insert(288, json!([600, 0, "pk", "tree", {}, [[0, "unsigned"]]])).unwrap();
    bob.insert(312, json!([32, 0, "space", 600, READ])).unwrap();
    assert_eq!(Client::connect(&server.address).unwrap().tuples(600).len(), 0);
}

#[test]
fn a_method_needs_the_right_to_call_it_and_the_right_on_its_space_unless_it_is_setuid() {
    let server = Server::lycosa().with_space();
    let (mut admin, mut bob) = (server.client(), user(&server, 32));
    assert_has(
        bob.call("box.space.s512:len", json!([])).unwrap_err().1,
        "Execute access to function",
    );
    for (id, name, setuid) in [(70, "box.space.s512:len", 1), (71, "box.space.s512:truncate", 0)] {
        let function = json!([
            id,
            1,
            name,
            setuid,
            "LUA",
            "",
            "function",
            [],
            "any",
            "none",
            "none",
            false,
            false,
            true,
            ["LUA"],
            {},
            "",
            "",
            ""
        ]);
        admin.insert(296, function).unwrap();
        grant(&server, 32, "function", json!(id), EXECUTE);
    }
    assert_eq!(bob.call("box.space.s512:len", json!([])), Ok(json!(0)));
    assert_has(
        bob.call("box.space.s512:truncate", json!([])).unwrap_err().1,
        "Write access to space 's512'",
    );
}

#[test]
fn guest_cannot_make_the_log_grow() {
    let server = Server::lycosa().with_space();
    let (mut guest, vclock) = (Client::connect(&server.address).unwrap(), server.vclock());
    guest.delete(330, json!([999])).unwrap();
    guest.update(276, json!([999]), json!([["=", 1, "x"]])).unwrap();
    assert_eq!(server.vclock(), vclock);
}

#[test]
fn a_user_who_may_only_read_cannot_make_the_master_read_only() {
    let master = Server::lycosa().with_space();
    let mut replica = Server::lycosa().following(&[&master]).started();
    replica.wait_for_upstream(1, "follow");
    let uuid = replica.info()["uuid"].clone();
    replica.stop();
    let mut bob = user(&master, 32);
    grant(&master, 32, "universe", json!(0), SESSION_AND_USAGE | READ);
    wait_until("the old relay to end", || master.link(2)["downstream"]["status"] != "follow");
    bob.request(SUBSCRIBE, json!({"36": uuid, "38": {"1": 1_000_000}})).unwrap();
    master.client().fill([1]);
}

#[test]
fn a_right_revoked_during_a_transaction_is_gone_from_it() {
    let server = Server::lycosa().with_space();
    let mut bob = user(&server, 32);
    grant(&server, 32, "space", json!(SPACE), READ | WRITE);
    bob.stream = 1;
    bob.request(client::BEGIN, json!({})).unwrap();
    bob.fill([1]);
    server.client().delete(312, json!([32, "space", SPACE])).unwrap();
    assert_eq!(code(bob.select(SPACE, 0, 0, json!([1]))), 42);
    assert!(!bob.tuples(281).is_empty(), "the views stay open");
    assert_eq!(code(bob.request(client::COMMIT, json!({}))), 42);
}

#[test]
fn a_user_who_may_write_users_changes_their_own_password_only() {
    let server = Server::lycosa().started();
    let (mut bob, _) = (user(&server, 32), user(&server, 33));
    grant(&server, 32, "space", json!(304), READ | WRITE);
    let change = json!([["=", 4, {"chap-sha1": password_hash("new")}]]);
    assert_eq!(code(bob.update(304, json!([33]), change.clone())), 42);
    bob.update(304, json!([32]), change).unwrap();
    bob.log_in("u32", "new").unwrap();
}

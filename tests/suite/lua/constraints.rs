//! Foreign keys, constraints and default functions, for clients that run no Lua themselves.

use super::*;
use crate::support::client::{BEGIN, COMMIT};

const ORDERS: u32 = 513;

/// The orders refer to the rows of the usual space.
fn shop() -> Server {
    let server = Server::lycosa().with_space();
    server.client().eval(
        "box.schema.func.create('positive', {body = 'function(sum) return sum > 0 end', is_deterministic = true})
         box.schema.func.create('draw', {body = 'function() return require(\"uuid\").str() end'})
         local orders = box.schema.space.create('orders', {id = 513, format = {
             {'id', 'unsigned'},
             {'buyer', 'unsigned', foreign_key = {space = 's512', field = 1}},
             {'sum', 'number', constraint = 'positive'},
             {'token', 'string', default_func = 'draw'},
         }})
         orders:create_index('primary')
         orders:create_index('buyer', {parts = {'buyer'}, unique = false})",
    );
    server.put(json!([1]));
    server
}

#[test]
fn the_rules_hold_after_a_restart_and_on_a_replica_that_takes_over() {
    let mut master = shop();
    let mut replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    let check = |server: &Server, id: u32| {
        let mut client = server.client();
        assert_refused(
            client.insert(ORDERS, json!([id, 1, 0])),
            235,
            "'positive' failed for field '3 (sum)'",
        );
        assert_refused(
            client.insert(ORDERS, json!([id, 2, 5])),
            239,
            "foreign tuple was not found",
        );
        assert_eq!(
            client.insert(ORDERS, json!([id, 1, 5])).unwrap()[0][3].as_str().unwrap().len(),
            36
        );
        assert_refused(client.delete(SPACE, json!([1])), 238, "tuple is referenced");
    };
    master.restart();
    check(&master, 1);
    converged(&[&master, &replica]);
    assert_eq!(replica.client().tuples(ORDERS), master.client().tuples(ORDERS));
    master.stop();
    replica.configure("read_only", false);
    check(&replica, 2);
}

#[test]
fn a_streams_transaction_cannot_commit_what_the_rules_have_come_to_forbid() {
    let server = shop();
    let mut client = server.client();
    client.stream = 1;
    for change in [
        "box.space.s512:delete(1)",
        "box.schema.func.create('never', {body = 'function() end', is_deterministic = true})
         box.space.orders:alter{constraint = 'never'}",
    ] {
        server.put(json!([1]));
        client.request(BEGIN, json!({})).unwrap();
        client.insert(ORDERS, json!([1, 1, 5])).unwrap();
        server.client().eval(change);
        assert_refused(client.request(COMMIT, json!({})), 97, "conflict");
    }
    assert_eq!(client.tuples(ORDERS).len(), 0);
}

#[test]
fn a_constraint_can_neither_write_nor_hang_its_node() {
    let server = Server::lycosa().with_space();
    for (name, body) in [("writer", "box.space.s512:insert{9}"), ("endless", "while true do end")] {
        server.client().eval(&format!(
            "box.schema.func.create('{name}', {{body = 'function() {body} return true end', is_deterministic = true}})
             box.space.s512:alter{{constraint = '{name}'}}"
        ));
        assert!(server.client().insert(SPACE, json!([1])).is_err());
    }
    assert_eq!(server.tuples().len(), 0);
}

#[test]
fn a_loop_that_tries_to_add_a_constraint_is_stopped() {
    let server = Server::lycosa().with_space();
    server.put(json!([1]));
    let outcome = server.client().try_eval(
        "box.schema.func.create('never', {body = 'function() end', is_deterministic = true})
         while true do pcall(box.space.s512.alter, box.space.s512, {constraint = 'never'}) end",
    );
    assert_refused(outcome, 32, "slice is exceeded");
}

#[test]
fn a_default_fills_what_a_trigger_has_left_out_so_that_no_follower_does() {
    let server = shop();
    let row = server.client().eval(
        "box.space.orders:before_replace(function(_, new) return box.tuple.new{new:unpack(1, 3)} end)
         return box.space.orders:insert{1, 1, 5, 'own'}",
    );
    assert_eq!(row[3].as_str().unwrap().len(), 36);
}

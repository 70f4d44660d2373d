//! BITSET, RTREE and functional indexes on running nodes. `tests/lua/cases` compares their answers with Tarantool's.

use serde_json::json;

use crate::support::client::{SELECT, select_body};
use crate::support::*;

const SCHEMA: &str = "
    box.schema.func.create('lower', {body = 'function(t) return {t[2]:lower()} end', is_deterministic = true, is_sandboxed = true})
    local s = box.schema.space.create('s', {is_sync = ...})
    s:create_index('id')
    s:create_index('name', {func = 'lower', parts = {{1, 'string'}}})
    s:create_index('bits', {type = 'bitset', parts = {3, 'unsigned'}})
    s:create_index('place', {type = 'rtree', parts = {4, 'array'}})";

fn with_schema(is_sync: bool) -> Server {
    let server = Server::lycosa().started();
    server.client().eval(&SCHEMA.replace("...", &is_sync.to_string()));
    server
}

/// Gives the ids of all rows, as each special index finds them by a plain SELECT.
fn found(server: &Server) -> [Vec<u64>; 3] {
    let (mut client, space) = (server.client(), 512);
    [(1, 5, json!([""])), (2, 8, json!([1])), (3, 11, json!([0, 0]))].map(
        |(index, iterator, key)| {
            let rows = client.request(SELECT, select_body(space, index, iterator, key)).unwrap();
            ids(rows.as_array().unwrap())
        },
    )
}

#[test]
fn they_are_built_on_a_replica_and_after_each_kind_of_start() {
    let master = with_schema(false);
    let fill = |ids: &str| {
        master.client().eval(&format!(
            "box.atomic(function() for id = {ids} do box.space.s:replace{{id, ('N%05d'):format(id), 1, {{id, 0}}}} end end)"
        ))
    };
    fill("1, 3000");
    let mut replica = Server::lycosa().following(&[&master]).started();
    fill("2001, 5000");
    let expected = [(); 3].map(|()| Vec::from_iter(1..=5000));
    converged(&[&master, &replica]);
    assert_eq!(found(&replica), expected);
    replica.restart();
    assert_eq!(found(&replica), expected);
    replica.snapshot();
    replica.restart();
    assert_eq!(found(&replica), expected);
}

#[test]
fn they_hide_what_has_not_been_confirmed() {
    let mut server = with_schema(true);
    server.client().eval("box.ctl.promote() box.space.s:insert{1, 'A', 1, {1, 1}}");
    server.configure("replication_synchro_quorum", 2);
    server.configure("replication_synchro_timeout", 600);
    let (mut writer, before) = (server.client(), server.vclock());
    writer.begin_eval(
        "box.atomic(function() box.space.s:delete(1) box.space.s:insert{2, 'B', 1, {2, 2}} end)",
    );
    wait_until("the write is logged", || server.vclock() != before);
    assert_eq!(found(&server), [[1]; 3]);
    server.configure("replication_synchro_quorum", 1);
    writer.receive().unwrap().outcome().unwrap();
    assert_eq!(found(&server), [[2]; 3]);
}

#[test]
fn a_function_that_never_ends_or_varies_cannot_harm_the_node_or_its_rows() {
    let server = Server::lycosa().started();
    let mut client = server.client();
    client.eval(
        "for name, body in pairs({endless = 'while true do end', varying = 'return {math.random(1e9)}'}) do
            box.schema.func.create(name, {body = 'function() ' .. body .. ' end', is_deterministic = true, is_sandboxed = true})
            box.schema.space.create(name):create_index('id')
            box.space[name]:create_index('made', {func = name, parts = {{1, 'unsigned'}}, unique = false})
        end",
    );
    assert_has(client.call("box.space.endless:insert", json!([[1]])).unwrap_err().1, "slice");
    client.eval("for id = 1, 2 do box.space.varying:insert{id} end box.space.varying:delete(1)");
    let refusal = client.try_eval("return box.space.varying.index.made:select()").unwrap_err().1;
    assert_has(refusal, "is incomplete, and cannot be used: its function has given two keys");
    assert_eq!(client.eval("return box.space.varying:select()"), json!([[2]]));
}

#[test]
fn a_clash_of_two_masters_in_a_unique_function_stops_the_link_and_names_the_index() {
    let mut first = with_schema(false);
    let mut second = Server::lycosa().following(&[&first]).started();
    converged(&[&first, &second]);
    second.configure("replication", json!([]));
    second.configure("read_only", false);
    second.wait_until_writable();
    first.client().eval("box.space.s:insert{1, 'Wolf', 1, {1, 1}}");
    second.client().eval("box.space.s:insert{2, 'WOLF', 1, {1, 1}}");
    first.configure("replication", json!([second.uri()]));
    assert_has(first.wait_for_upstream(2, "stopped").to_string(), "unique index \\\"name\\\"");
    assert_eq!(found(&first), [[1]; 3]);
}

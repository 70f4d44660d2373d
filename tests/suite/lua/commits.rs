//! Nothing that a script sends leaves before all that it may show has committed.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use super::*;
use crate::support::client::{EVAL, PING, WATCH};
use crate::support::trio::{ASYNC_SPACE, Pending, Trio};

/// A PING comes back ahead of the reply to `code`, which has run by then.
fn held(server: &Server, code: &str) -> Pending {
    let mut client = server.client();
    client.queue(EVAL, json!({"39": code, "33": []}));
    for _ in 0..3 {
        client.request(PING, json!({})).unwrap();
    }
    Pending(client)
}

#[test]
fn a_reply_waits_for_the_quorum_of_a_write_that_any_fiber_has_seen() {
    let trio = Trio::start().owned();
    let master = &trio.nodes[0];
    master.client().eval("box.space.s512:on_replace(function(_, new) last = new[1] end)");
    let silence = trio.wires.mute(0);
    let writer = held(master, "return box.space.s512:insert{7}");
    master.wait_for_queue(1);
    let readers = ["return box.space.s512:get(7)[1]", "return last", "box.session.push(last)"]
        .map(|code| held(master, code));
    assert_eq!(master.keys()[0].len(), 0);
    drop(silence);
    assert_eq!(writer.outcome(), Ok(json!([[7]])));
    for Pending(mut reader) in readers {
        assert_eq!(reader.receive().unwrap().body["48"], json!([7]));
    }
}

#[test]
fn a_lone_write_that_lacks_its_quorum_holds_up_only_calls_that_may_show_it() {
    let trio = Trio::start().owned();
    let (master, silence) = (&trio.nodes[0], trio.wires.mute(0));
    let writer = held(master, "return box.space.s512:insert{7}");
    master.wait_for_queue(1);
    let unrelated = format!("return box.info.synchro.queue.len + box.space[{ASYNC_SPACE}]:len()");
    assert_eq!(master.client().eval(&unrelated), 1);
    let reader = held(master, "return box.space.s512:len()");
    drop(silence);
    assert_eq!([writer.outcome(), reader.outcome()], [Ok(json!([[7]])), Ok(json!([1]))]);
}

#[test]
fn a_write_without_a_quorum_raises_in_its_fiber_and_fails_whoever_has_read_it() {
    let mut trio = Trio::start().owned();
    trio.nodes[1..].iter_mut().for_each(Server::stop);
    let master = &mut trio.nodes[0];
    master.client().eval("gate = require('fiber').cond()");
    let writer = held(
        master,
        "box.begin()
         box.space.s512:insert{7}
         box.on_rollback(function() undone = true end)
         local is_done, failure = pcall(box.commit)
         return is_done, failure.code, undone",
    );
    master.wait_for_queue(1);
    let sleeper = held(master, "local row = box.space.s512:get(7) gate:wait() return row");
    let reader = held(master, "return box.space.s512:get(7)");
    assert_eq!(master.time_out(reader).0, 217);
    assert_eq!(writer.outcome(), Ok(json!([false, 216, true])));
    master.client().eval("gate:signal()");
    assert_refused(sleeper.outcome(), 217, "rollback");
    assert_eq!(
        master
            .client()
            .eval(&format!("return box.space.s512:len() + box.space[{ASYNC_SPACE}]:len()")),
        0
    );
}

#[test]
fn neither_an_event_nor_a_reply_shows_a_write_that_has_failed_by_way_of_a_variable() {
    let server = Server::lycosa().with_space();
    let (mut client, mut watcher) = (server.client(), server.client());
    client.eval(
        "box.schema.space.create('doomed', {is_sync = true}):create_index('primary')
         box.ctl.promote()
         box.cfg{replication_synchro_quorum = 2, replication_synchro_timeout = 0.05}",
    );
    let outcome = client.try_eval(
        "box.space.s512:insert{1}
         require('fiber').create(pcall, box.atomic, function() row = box.space.doomed:insert{2} end)
         box.broadcast('row', row)
         return row",
    );
    assert_refused(outcome, 78, "own writes have committed");
    watcher.queue(WATCH, json!({"87": "row"}));
    assert_eq!(watcher.receive().unwrap().body, json!({"87": "row"}));
    assert_eq!(server.tuples(), [json!([1])]);
}

#[test]
fn a_console_gets_the_error_for_an_answer_that_was_undone_and_goes_on() {
    let server = Server::lycosa().with_app("").started();
    let path = server.data_dir().join("console.sock");
    server.client().eval(&format!(
        "box.schema.space.create('doomed', {{is_sync = true}}):create_index('primary')
         box.ctl.promote()
         box.cfg{{replication_synchro_quorum = 2, replication_synchro_timeout = 0.05}}
         require('console').listen({path:?})"
    ));
    let mut console = UnixStream::connect(path).unwrap();
    let statements =
        "s = box.space.doomed require('fiber').create(pcall, s.insert, s, {1}) return s:len()
                      s:len()
                      \\quit\n";
    console.write_all(statements.as_bytes()).unwrap();
    let answers = io::read_to_string(console).unwrap();
    assert_has(&answers, "- error: A rollback for a synchronous transaction");
    assert!(answers.contains("- 0\n") && !answers.contains("- 1\n"), "{answers}");
}

#[test]
fn a_full_disk_raises_in_each_writer_and_every_reply_tells_the_truth() {
    let mut server = Server::lycosa().with("wal_mode", "write").on_a_disk_of(2 << 20).with_space();
    let mut client = server.client();
    client.eval(
        "function put(id) return box.space.s512:insert{id, require('digest').urandom(4000)}[1] end",
    );
    let outcomes = client.pipeline((0..2000).map(|id| call_body("put", json!([id]))));
    let has_committed = |id: &usize| match &outcomes[*id] {
        Err((40, _)) => false,
        Err((78, message)) if message.contains("own writes have committed") => true,
        outcome => *outcome.as_ref().unwrap() == json!([id]),
    };
    let acknowledged = Vec::from_iter((0..2000).filter(has_committed));
    assert!((1..2000).contains(&acknowledged.len()));
    let caught = "local _, failure = pcall(box.space.s512.insert, box.space.s512, {5000, require('digest').urandom(1000000)})
                  return {failure.code, box.space.s512:get(5000) == nil}";
    wait_until("the disk to be full", || client.try_eval(caught) == Ok(json!([40, true])));
    let keys = "return box.space.s512:pairs():map(function(row) return row[1] end):totable()";
    assert_eq!(client.eval(keys), json!(acknowledged));
    server.kill();
    server.start();
    assert_eq!(server.client().eval(keys), json!(acknowledged));
}

#[test]
fn fibers_that_move_money_keep_its_sum_for_readers_replicas_and_a_recovery() {
    const APP: &str = "
        box.once('accounts', function()
            local accounts = box.schema.space.create('accounts', {id = 512})
            accounts:create_index('primary')
            box.atomic(function() for id = 1, 10 do accounts:insert{id, 100} end end)
        end)
        local accounts = box.space.accounts
        local function move(from, to)
            local amount = math.min(accounts:get(from)[2], 7)
            accounts:update(from, {{'-', 2, amount}})
            accounts:update(to, {{'+', 2, amount}})
        end
        for _ = 1, box.info.ro and 0 or 20 do
            require('fiber').create(function()
                while true do box.atomic(move, math.random(10), math.random(10)) end
            end)
        end";
    let sum =
        |server: &Server| server.tuples().iter().map(|row| row[1].as_u64().unwrap()).sum::<u64>();
    let mut master = Server::lycosa().with_app(APP).started();
    let replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    for round in 1..=2 {
        wait_until("more transfers", || {
            assert_eq!([sum(&master), sum(&replica)], [1000; 2]);
            replica.vclock()["1"] > 2000 * round
        });
        master.kill();
        master.start();
    }
}

#[test]
fn other_calls_go_on_while_a_fiber_builds_an_index() {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    client.fill(0..20_000);
    let built = client.eval(
        "local fiber, space, turns = require('fiber'), box.space.s512, 0
         local writer = fiber.create(function() while true do turns = turns + 1 space:replace{20000 + turns, 'new'} end end)
         local index = space:create_index('text', {parts = {2, 'string'}, unique = false})
         writer:cancel()
         return {index:count() == space:len(), turns > 1}",
    );
    assert_eq!(built, json!([true, true]));
}

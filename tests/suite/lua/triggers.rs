//! The triggers of a space, for writes that come from clients, streams and peers.

use super::*;
use crate::support::client::{BEGIN, COMMIT, ROLLBACK};
use crate::support::sites::Sites;

const AUDIT: &str = "
    local rows, audit = box.space.s512, box.space.s513
    rows:before_replace(function(old, new)
        if new and new[2] == 'refuse' then error('refused') end
        if new and new[2] == 'keep' then return old end
        return new and new:update{{'=', 3, old and old[3] + 1 or 1}}
    end)
    rows:on_replace(function(old, new, _, request)
        audit:auto_increment{request, (new or old)[1], box.session.user()}
        if new and new[2] == 'undo' then error('undone') end
        box.on_commit(function() committed = (committed or 0) + 1 end)
        box.on_rollback(function() rolled_back = (rolled_back or 0) + 1 end)
    end)";

fn audited() -> Server {
    let server = Server::lycosa().with_space();
    server.client().create_space(513, json!({}));
    server.client().eval(AUDIT);
    server
}

#[test]
fn a_clients_write_runs_the_triggers_in_one_transaction_and_the_log_holds_their_result() {
    let mut server = audited();
    let replica = Server::lycosa().with("read_only", true).following(&[&server]).started();
    let mut client = server.client();
    assert_eq!(client.insert(SPACE, json!([1, "a"])), Ok(json!([[1, "a", 1]])));
    assert_eq!(client.update(SPACE, json!([1]), json!([["=", 1, "b"]])), Ok(json!([[1, "b", 2]])));
    assert_eq!(client.update(SPACE, json!([1]), json!([["=", 1, "keep"]])), Ok(json!([])));
    assert_refused(client.insert(SPACE, json!([2, "refuse"])), 32, "refused");
    assert_refused(client.insert(SPACE, json!([2, "undo"])), 32, "undone");
    let audit = [json!([1, "INSERT", 1, "admin"]), json!([2, "UPDATE", 1, "admin"])];
    assert_eq!(client.eval("return committed"), 2);
    server.restart();
    assert_eq!(converged(&[&server, &replica]), [json!([1, "b", 2])]);
    assert_eq!([server.client().tuples(513), replica.client().tuples(513)], [audit.clone(), audit]);
}

#[test]
fn a_streams_transaction_runs_each_trigger_once_and_conflicts_on_the_row_that_they_saw() {
    let server = audited();
    let mut client = server.client();
    client.stream = 1;
    for end in [COMMIT, ROLLBACK] {
        client.request(BEGIN, json!({})).unwrap();
        client.insert(SPACE, json!([end, "a"])).unwrap();
        assert_refused(client.insert(SPACE, json!([99, "undo"])), 32, "undone");
        client.request(end, json!({})).unwrap();
    }
    assert_eq!((ids(&server.tuples()), client.tuples(513).len()), (vec![COMMIT.into()], 1));
    assert_eq!(client.eval("return {committed, rolled_back}"), json!([1, 1]));

    server.client().eval("box.space.s512:on_replace(nil, box.space.s512:on_replace()[1])");
    client.request(BEGIN, json!({})).unwrap();
    client.upsert(SPACE, json!([COMMIT, "b"]), json!([["=", 1, "b"]])).unwrap();
    server.put(json!([COMMIT, "other"]));
    assert_refused(client.request(COMMIT, json!({})), 97, "conflict");
}

#[test]
fn a_replica_runs_its_triggers_on_a_peers_rows_and_a_failing_one_stops_the_link_with_nothing_applied()
 {
    let master = Server::lycosa().with_space();
    master.client().create_space(513, json!({"group_id": 1}));
    let mut replica = Server::lycosa().with("read_only", true).following(&[&master]).with_app(
        "box.space.s512:on_replace(function(old, new, _, request)
             box.space.s513:auto_increment{request, old, new, box.session.type()}
             assert(is_mended or not new or new[2] ~= 'bad', 'a bad row')
         end)",
    );
    replica.start();
    master.client().eval("local s = box.space.s512 box.atomic(function() s:insert{1, 'a'} s:delete{7} s:update(1, {{'=', 2, 'b'}}) end)");
    converged(&[&master, &replica]);
    // The rows that it has missed wait until the script has set its trigger again.
    replica.stop();
    master.client().delete(SPACE, json!([1])).unwrap();
    replica.start();
    converged(&[&master, &replica]);
    let seen = json!([
        [1, "INSERT", null, [1, "a"], "applier"],
        [2, "UPDATE", [1, "a"], [1, "b"], "applier"],
        [3, "DELETE", [1, "b"], null, "applier"]
    ]);
    assert_eq!(json!(replica.client().tuples(513)), seen);

    master.put(json!([2, "bad"]));
    assert_has(replica.wait_for_upstream(1, "stopped")["message"].as_str().unwrap(), "a bad row");
    assert_eq!((replica.tuples().len(), replica.client().tuples(513).len()), (0, 3));
    replica.client().eval("is_mended = true box.ctl.resume()");
    assert_eq!(converged(&[&master, &replica]), [json!([2, "bad"])]);
}

#[test]
fn before_replace_settles_a_duplicate_key_between_two_masters() {
    let mut sites = Sites::of_lycosa(|server| server);
    for server in [&sites.a, &sites.b] {
        server.client().eval(
            "box.space.s512:before_replace(function(old, new, _, request)
                 if old and request == 'INSERT' and box.session.type() == 'applier' then
                     return old[2] > new[2] and old or new:update{}
                 end
             end)",
        );
    }
    sites.cut();
    for (server, values) in [(&sites.a, [1, 9]), (&sites.b, [5, 5])] {
        for (key, value) in values.into_iter().enumerate() {
            server.client().insert(SPACE, json!([key, value])).unwrap();
        }
    }
    assert_eq!(sites.heal(), json!([[0, 5], [1, 9]]));
    sites.a.restart();
    assert_eq!(sites.heal(), json!([[0, 5], [1, 9]]));
}

#[test]
fn a_trigger_that_yields_or_never_ends_fails_its_write_alone() {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    client.eval(
        "box.space.s512:on_replace(function(_, new)
             if new[1] == 1 then require('fiber').sleep(0) end
             while new[1] == 2 do end
             if new[1] == 3 then box.space.s512:replace(new) end
         end)",
    );
    assert_refused(client.insert(SPACE, json!([1])), 154, "fiber yield");
    assert_refused(client.insert(SPACE, json!([2])), 32, "slice is exceeded");
    assert_refused(client.insert(SPACE, json!([3])), 121, "nesting limit");
    client.insert(SPACE, json!([4])).unwrap();
    assert_eq!(ids(&server.tuples()), [4]);
}

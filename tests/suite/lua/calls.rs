//! CALL and EVAL: names, rights, streams, pushes, events and sessions.

use super::*;
use crate::support::client::{
    BEGIN, COMMIT, EVAL, INSERT, PING, ROLLBACK, SELECT, WATCH, select_body,
};

#[test]
fn a_call_finds_globals_paths_methods_and_stored_bodies_and_those_survive_a_restart() {
    let mut server = Server::lycosa().with_space();
    let mut client = server.client();
    client.eval(
        "function add(a, b) return a + b end
         shop = {tills = {{total = 7, sum = function(self, more) return self.total + more end}}, ['a b'] = {f = add}}
         box.schema.func.create('double', {body = 'function(n) return 2 * n, \"twice\" end'})",
    );
    for (function, arguments, result) in [
        ("add", json!([1, 2]), json!(3)),
        ("shop.tills[1]:sum", json!([1]), json!(8)),
        ("shop['a b'].f", json!([2, 2]), json!(4)),
        ("box.space.s512:auto_increment", json!([["x"]]), json!([1, "x"])),
        ("box.session.user", json!([]), json!("admin")),
    ] {
        assert_eq!(client.call(function, arguments), Ok(result), "{function}");
    }
    for missing in ["nothing", "shop", "shop.none.f", "add.x", "shop.tills[", ""] {
        assert_refused(client.call(missing, json!([])), 33, "is not defined");
    }
    server.restart();
    let (kind, body) = call_body("double", json!([4]));
    assert_eq!(server.client().request(kind, body), Ok(json!([8, "twice"])));
}

#[test]
fn values_keep_their_types_through_a_call() {
    let server = Server::lycosa().started();
    let values = json!([null, true, -1, u64::MAX, i64::MIN, 1.5, "", [], {}, [null, {"a": [1]}]]);
    let body = json!({"39": "return ...", "33": values});
    assert_eq!(server.client().request(EVAL, body), Ok(values));
}

#[test]
fn an_error_has_its_code_and_text_and_the_log_has_its_traceback() {
    let server = Server::lycosa()
        .with_app(
            "function outer() local t = inner() return t end\nfunction inner() error('boom') end",
        )
        .with_space();
    let mut client = server.client();
    let frame = client.exchange(CALL, call_body("outer", json!([])).1).unwrap();
    assert_has(
        frame.body["82"]["0"][0]["6"]["traceback"].as_str().unwrap(),
        "app.lua:1: in function",
    );
    assert_refused(frame.outcome(), 32, "app.lua:2: boom");
    server.wait_for_log("app.lua:2: in function 'inner'");
    assert_refused(client.try_eval("box.error({code = 777, reason = 'mine'})"), 777, "mine");
    assert_refused(client.try_eval("return ("), 32, "eval:1:");
    assert_refused(client.try_eval("return print"), 32, "unsupported Lua type 'function'");
    assert_refused(
        client.try_eval("box.begin() box.space.s512:insert{1}"),
        30,
        "Transaction is active",
    );
    assert_eq!(server.tuples().len(), 0);
}

#[test]
fn each_kind_of_grant_opens_what_it_names_and_no_more() {
    let server = Server::lycosa().with_space();
    server.client().eval(
        "function peek() return box.space.s512:len() end
         function free() return 1 end
         function owned() return {box.session.user(), box.session.effective_user(), peek()} end
         box.schema.func.create('peek')
         box.schema.func.create('owned', {setuid = true})",
    );
    let allowed = |grants: &str, name: &str| {
        let mut client = user_with(&server, name, grants);
        let calls =
            ["free", "peek", "owned", "box.session.user"].map(|it| client.call(it, json!([])));
        let outcomes = calls.into_iter().chain([client.try_eval("return 1")]);
        Vec::from_iter(outcomes.map(|it| it.map_err(|(code, _)| assert_eq!(code, 42)).is_ok()))
    };
    assert_eq!(allowed("", "a"), [false; 5]);
    assert_eq!(allowed("grant('execute', 'lua_eval')", "b"), [false, false, false, false, true]);
    assert_eq!(allowed("grant('execute', 'lua_call')", "c"), [true, false, false, false, false]);
    assert_eq!(
        allowed("grant('execute', 'lua_call', 'box.session.user')", "d"),
        [false, false, false, true, false]
    );
    // The function itself has its caller's rights, and so may not read.
    assert_eq!(allowed("grant('execute', 'universe')", "e"), [true, false, true, true, true]);
    let mut client = user_with(&server, "f", "grant('execute', 'function', 'owned')");
    assert_eq!(client.call("owned", json!([])), Ok(json!(["f", "admin", 0])));
}

#[test]
fn ten_thousand_calls_wait_on_one_connection_and_hold_up_nothing() {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    client.eval("gate, waiting = require('fiber').cond(), 0 function wait(n) waiting = waiting + 1 gate:wait() return n end");
    for number in 0..10_000 {
        let (kind, body) = call_body("wait", json!([number]));
        client.queue(kind, body);
    }
    client.request(PING, json!({})).unwrap();
    client.insert(SPACE, json!([1])).unwrap();
    assert_eq!(client.eval("return waiting"), 10_000);
    server.client().eval("gate:broadcast()");
    let numbers =
        (0..10_000).map(|_| client.receive().unwrap().outcome().unwrap()[0].as_u64().unwrap());
    assert!(numbers.eq(0..10_000));
}

#[test]
fn a_read_after_a_pipelined_call_sees_its_write() {
    let server = Server::lycosa().with_space();
    let requests = [
        call_body("box.space.s512:auto_increment", json!([[]])),
        (SELECT, select_body(SPACE, 0, 2, json!([]))),
    ];
    assert_eq!(server.client().pipeline(requests)[1], Ok(json!([[1]])));
}

#[test]
fn calls_on_a_stream_run_in_order_and_within_its_transaction() {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    client.eval("function slow(id) require('fiber').sleep(0.01) return box.space.s512:insert{id, box.space.s512:len()} end");
    client.stream = 1;
    let slow = |id| call_body("slow", json!([id]));
    let outcomes = client.pipeline([
        (BEGIN, json!({})),
        slow(1),
        slow(2),
        (SELECT, select_body(SPACE, 0, 2, json!([]))),
    ]);
    assert_eq!(outcomes[3], Ok(json!([[1, 0], [2, 1]])));
    assert_eq!(server.tuples().len(), 0);
    assert!(
        client
            .pipeline([(COMMIT, json!({})), (BEGIN, json!({})), slow(3), (ROLLBACK, json!({}))])
            .iter()
            .all(Result::is_ok)
    );
    assert_eq!(ids(&server.tuples()), [1, 2]);

    // What the call has read counts towards a conflict.
    client.pipeline([(BEGIN, json!({})), slow(4)]);
    server.put(json!([9]));
    assert_refused(client.request(COMMIT, json!({})), 97, "conflict");
}

#[test]
fn pushes_come_in_order_before_the_reply_and_a_broadcast_reaches_watchers() {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    client
        .begin_eval("box.session.push(1) box.space.s512:insert{1} box.session.push({2}) return 3");
    let frames = [(); 3]
        .map(|()| client.receive().unwrap())
        .map(|it| json!([it.header["0"], it.body["48"]]));
    assert_eq!(frames, [json!([128, [1]]), json!([128, [[2]]]), json!([0, [3]])]);

    client.eval("box.space.s512:on_replace(function(_, new) box.session.push(new[1]) end)");
    let syncs = [
        client.queue(INSERT, json!({"16": SPACE, "33": [7]})),
        client.begin_eval("box.space.s512:insert{8}"),
    ];
    let frames = [(); 4].map(|()| client.receive().unwrap());
    let [of_write, of_call] = syncs.map(|sync| {
        Vec::from_iter(frames.iter().filter(|it| it.sync() == sync).map(|it| it.body["48"].clone()))
    });
    assert_eq!((of_write, of_call), (vec![json!([7]), json!([[7]])], vec![json!([8]), json!([])]));

    client.queue(WATCH, json!({"87": "price"}));
    assert_eq!(client.receive().unwrap().body, json!({"87": "price"}));
    client.queue(WATCH, json!({"87": "price"}));
    server.client().eval("box.broadcast('price', 5)");
    assert_eq!(client.receive().unwrap().body, json!({"87": "price", "88": 5}));
}

#[test]
fn session_triggers_see_each_connection_and_can_refuse_it() {
    let server = Server::lycosa().started();
    let mut first = user_with(&server, "spider", "grant('super')");
    let mut operator = server.operator();
    operator.eval(
        "events = {}
         local function note(...) table.insert(events, table.concat({...}, ' ')) end
         box.session.on_connect(function()
             require('fiber').yield()
             assert(not is_closed, 'we are closed')
             box.session.storage.mark = 'marked'
         end)
         box.session.on_auth(function(name, is_accepted)
             note(name, tostring(is_accepted))
             assert(name ~= 'admin', 'not from there')
         end)
         box.session.on_disconnect(function()
             if box.session.user() == 'spider' then note('gone', tostring(box.session.storage.mark)) end
         end)",
    );
    let mut client = Client::connect(&server.address).unwrap();
    assert_refused(client.log_in("spider", "wrong"), 47, "invalid");
    assert_refused(client.log_in("admin", server::PASSWORD), 32, "not from there");
    assert_refused(client.try_eval("return 1"), 42, "user 'guest'");
    client.log_in("spider", "spider").unwrap();
    // Its call would wait for ever, and the trigger runs all the same.
    client.begin_eval("require('fiber').cond():wait()");
    drop(client);
    let expected = json!(["spider false", "admin true", "spider true", "gone marked"]);
    wait_until("the triggers", || operator.eval("return events") == expected);

    first.eval("is_closed = true");
    let mut refused = Client::connect(&server.address).unwrap();
    assert_refused(refused.receive().unwrap().outcome(), 32, "we are closed");
    assert!(refused.receive().is_err());
    assert_eq!(server.operator().eval("return 1"), 1);
}

//! No script takes its node down.

use super::*;

#[test]
fn every_kind_of_endless_loop_is_stopped_and_its_transaction_undone() {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    for endless in [
        "local n = 0 while true do n = n + 1 end",
        "while true do pcall(function() while true do end end) end",
        "xpcall(function() while true do end end, function() while true do end end) while true do end",
        "coroutine.wrap(function() while true do end end)()",
        "string.find(('a'):rep(100000), '.-.-.-.-.-b')",
        "local t = {} for _ = 1, 100 do t = {t, t} end return t",
    ] {
        let outcome = client.try_eval(&format!("box.begin() box.space.s512:insert{{1}} {endless}"));
        let (_, message) = outcome.unwrap_err();
        assert!(
            message.contains("slice is exceeded") || message.contains("once it is encoded"),
            "{endless}: {message}"
        );
    }
    assert_refused(
        client.try_eval("while true do require('fiber').create(function() end) end"),
        32,
        "slice is exceeded",
    );
    assert_refused(
        client.try_eval("error(setmetatable({}, {__tostring = function() while true do end end}))"),
        32,
        "into text",
    );
    assert_eq!(server.tuples().len(), 0);
}

#[test]
fn a_fiber_that_only_yields_lets_clients_in_and_lets_the_node_stop() {
    let mut server = Server::lycosa().with_space();
    server.client().eval(
        "local fiber = require('fiber')
         local channel = fiber.channel()
         fiber.create(function() while true do pcall(fiber.yield) end end)
         fiber.create(function() while true do pcall(channel.put, channel, 1) end end)
         fiber.create(function() while true do pcall(channel.get, channel) end end)",
    );
    server.client().fill(0..100);
    server.stop();
}

#[test]
fn neither_a_search_nor_the_report_of_an_error_outlasts_a_slice() {
    let server = Server::lycosa().started();
    let mut client = server.client();
    let search = "local text, sought, found = ('a'):rep(2^23), ('a'):rep(2^22) .. 'b', 0
                  for turn = 1, 1000 do
                      found = found + ((turn < 1000 and 'ab' or text):find(turn < 1000 and 'b' or sought, 1, true) or 0)
                  end
                  return found";
    assert_eq!(client.eval(search), 1998);
    client.eval(
        "local function spin()
             while not is_over do end
         end
         function string.gsub() require('fiber').create(spin) end
         require('fiber').new(spin)",
    );
    client.eval("is_over = true");
}

#[test]
fn every_kind_of_endless_recursion_is_an_error() {
    // On a busy machine the slice may end before the stack does, and only a script can make it longer.
    let patient = Server::lycosa().with_app("require('fiber').set_max_slice(100)").started();
    let server = Server::lycosa().started();
    let (mut trusted, mut client) = (patient.client(), server.client());
    for recursive in [
        "return 1 + f()",
        "return (('x'):gsub('.', f))",
        "table.sort({1, 2, 3}, f)",
        "return (coroutine.wrap(f)())",
        "error(select(2, coroutine.resume(coroutine.create(f))), 0)",
        "error(select(2, load(f)), 0)",
        "return (('%s'):format(setmetatable({}, {__tostring = f})))",
        "return (os.time(setmetatable({}, {__index = f})))",
        "return (require('msgpack').encode(setmetatable({}, {__serialize = f})))",
        "return (box.session.su('admin', f))",
    ] {
        let code = format!("local function f() {recursive} end return f()");
        assert_refused(trusted.try_eval(&code), 32, "stack overflow");
        let (_, text) = client.try_eval(&code).unwrap_err();
        assert!(text.contains("stack overflow") || text.contains("slice is exceeded"), "{text}");
    }
    assert_refused(client.try_eval("local t = {} t[1] = t return t"), 32, "Too high nest level");
}

#[test]
fn memory_past_the_limit_is_refused_and_can_be_given_back() {
    let server = Server::lycosa().with("lua_memory", 32 << 20).with_space();
    let mut client = server.client();
    server.put(json!([1, "x".repeat(500_000)]));
    for greedy in [
        "return ('x'):rep(1e9)",
        "local t = {} while true do t[#t + 1] = {} end",
        "local t = {} while true do t[#t + 1] = box.space.s512:get(1) end",
        "hoard = {} while true do hoard = {hoard, ('x'):rep(1000) .. #hoard .. math.random()} end",
    ] {
        assert_refused(client.try_eval(greedy), 2, "raise lua_memory");
    }
    client.eval("hoard = nil collectgarbage()");
    assert_eq!(client.eval("return #('x'):rep(1e6)"), 1_000_000);
}

#[test]
fn fibers_past_the_limit_are_refused() {
    let server = Server::lycosa().started();
    let mut client = server.client();
    let spawn = "local fiber = require('fiber')
                 gate = gate or fiber.cond()
                 for _ = 1, 1000 do fiber.create(gate.wait, gate) fiber.yield() end";
    assert_eq!((0..40).position(|_| client.try_eval(spawn).is_err()), Some(29));
    assert_refused(client.try_eval(spawn), 2, "30000 fibers");
    client.eval("gate:broadcast()");
    wait_until("the fibers to end", || client.try_eval(spawn).is_ok());
}

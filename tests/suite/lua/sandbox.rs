//! On a node that was given no script, clients' code does not reach the host.

use super::*;

#[test]
fn a_node_without_a_script_gives_no_files_processes_sockets_ffi_or_bytecode() {
    let server = Server::lycosa().started();
    let (mut client, marker) = (server.client(), server.data_dir().join("marker"));
    let modules =
        ["ffi", "fio", "socket", "popen", "net.box", "http.client", "jit.util", "string.buffer"];
    let others = [
        format!("io.open({marker:?}, 'w')"),
        format!("os.execute('touch ' .. {marker:?})"),
        "os.getenv('LYCOSA_ADMIN_PASSWORD')".into(),
        "os.exit()".into(),
        "os.remove('x')".into(),
        "dofile('x')".into(),
        "loadfile('x')".into(),
        "package.loadlib('x', 'y')".into(),
        "debug.getregistry()".into(),
        "debug.getupvalue(box.begin, 1)".into(),
        "debug.sethook()".into(),
        "newproxy(true)".into(),
    ];
    for code in modules.map(|name| format!("require('{name}')")).into_iter().chain(others) {
        assert_refused(client.try_eval(&code), 32, "start it with --app");
    }
    for loader in ["load(dumped)", "loadstring(dumped)", "load(dumped, 'x', 'b')"] {
        let code = format!("local dumped = string.dump(function() end) assert({loader})");
        assert_refused(client.try_eval(&code), 32, "wrong mode");
    }
    assert_eq!(client.eval("return getfenv(box.begin) == _G and package.loaded.ffi == nil"), true);
    for code in [
        "setfenv(box.begin, {})",
        "require('console').listen('127.0.0.1:0')",
        "box.cfg{listen = '127.0.0.1:0'}",
        "box.cfg{log = 'x'}",
        "box.session.new{fd = 0}",
        "require('fiber').set_max_slice(100)",
    ] {
        assert!(client.try_eval(code).is_err(), "{code}");
    }
    assert!(!marker.exists());
}

#[test]
fn the_right_to_eval_gives_no_other_right_there() {
    let server = Server::lycosa().with_space();
    let mut client = user_with(&server, "spider", "grant('execute', 'lua_eval')");
    for code in [
        "box.space.s512:insert{1}",
        "box.session.su('admin')",
        "box.cfg{read_only = true}",
        "box.snapshot()",
        "box.space.s512:on_replace(print)",
        "box.session.on_connect(print)",
        "box.ctl.on_shutdown(print)",
        "box.schema.user.grant('spider', 'super')",
        "box.schema.user.passwd('admin', 'mine')",
        "local fiber = require('fiber').new(box.space.s512.len, box.space.s512) fiber:set_joinable(true) assert(fiber:join())",
    ] {
        let (code_found, message) = client.try_eval(code).unwrap_err();
        assert!([42, 45, 82].contains(&code_found), "{code}: {message}");
    }
    client.eval(
        "users = {}
         local function note() table.insert(users, box.session.effective_user()) end
         box.watch('box.status', note)
         box.begin() box.on_rollback(note) require('fiber').sleep(0.01) box.rollback()",
    );
    server.client().eval("box.cfg{read_only = true}");
    wait_until("the callbacks", || client.eval("return #users") == 3);
    assert_eq!(client.eval("return users"), json!(["spider", "spider", "spider"]));
}

#[test]
fn a_script_opens_the_host_and_an_options_password_stays_hidden() {
    let master = Server::lycosa().started();
    let replica = Server::lycosa().following(&[&master]).with_app("").started();
    let mut client = replica.client();
    assert_eq!(
        client.eval(
            "return require('fio').path.is_dir(box.cfg.memtx_dir) and require('ffi').sizeof('int')"
        ),
        4
    );
    assert_eq!(client.eval("return box.cfg.replication[1]"), format!("admin@{}", master.address));
}

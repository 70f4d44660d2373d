//! `lycosa lua`, the link named `tarantool`, `lycosa run --app`, `lycosa console`, and the commands of `docs/lua.md`.

use std::fs;
use std::process::Command;

use super::*;
use crate::operations::lycosa_with;
use crate::support::server::{PASSWORD, lycosa_command, unused_address};
use crate::support::shell::{Shell, blocks};

/// Gives the status, and then standard output and standard error.
fn run_in(folder: &Path, command: &mut Command) -> (i32, String, String) {
    let output = command.current_dir(folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[test]
fn the_command_and_its_link_run_code_and_files_and_end_with_their_fibers() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, link) = (folder.path(), link_in(folder.path()));
    fs::write(folder.join("helper.lua"), "return {name = 'helper'}").unwrap();
    fs::write(
        folder.join("main.lua"),
        "#!/usr/bin/env tarantool
         local fiber = require('fiber')
         fiber.create(function() fiber.sleep(0.01) print('last') end)
         print(first, helper.name, arg[0], ...)",
    )
    .unwrap();
    let arguments = ["-e", "first = 1", "-l", "helper", "main.lua", "-x", "y"];
    let expected = (0, "1\thelper\tmain.lua\t-x\ty\nlast\n".into(), String::new());
    assert_eq!(run_in(folder, Command::new(&link).args(arguments)), expected);
    assert_eq!(run_in(folder, lycosa_command().arg("lua").args(arguments)), expected);
    assert!(run_in(folder, Command::new(&link).arg("--version")).1.starts_with("Tarantool 3.3.0-"));

    let lua = |code| run_in(folder, lycosa_command().args(["lua", "-e", code]));
    assert_eq!(
        lua("box.ctl.on_shutdown(function() print('bye') end) os.exit(3) print('after')"),
        (3, "bye\n".into(), String::new())
    );
    assert_eq!(
        lua("io.write(require('popen').shell(arg[-1] .. ' -e \"print(7)\"', 'r'):read())").1,
        "7\n"
    );
    for (code, complaint) in [
        ("local function f() error('boom') end f()", "boom\nstack traceback:"),
        ("box.space.x:get(1)", "Please call box.cfg{} first"),
        ("box.cfg{lisen = 1}", "Incorrect value for option 'lisen'"),
        ("dofile('none.lua')", "none.lua"),
        ("require('swim')", "lycosa lacks Tarantool's module 'swim'"),
    ] {
        let (status, _, log) = lua(code);
        assert_has(log, complaint);
        assert_eq!(status, 1);
    }
}

#[test]
fn a_script_starts_its_node_with_old_options_listens_later_and_finds_its_data_again() {
    let (mut server, script) = (Server::lycosa(), "
        box.cfg{slab_alloc_arena = 0.1, snap_dir = '.', vinyl_memory = 1e6, feedback_enabled = false, pid_file = 'pid', log_level = 5}
        box.once('first', function()
            box.schema.user.passwd('admin', arg[2])
            box.schema.space.create('starts', {id = 512, engine = 'vinyl'}):create_index('primary')
        end)
        box.space.starts:auto_increment{box.cfg.memtx_memory}
        box.ctl.on_shutdown(function() box.space.starts:auto_increment{'stop'} end)
        box.cfg{listen = arg[1]}");
    fs::write(server.data_dir().join("init.lua"), script).unwrap();
    for rows in [json!([[1, 107374182]]), json!([[1, 107374182], [2, "stop"], [3, 107374182]])] {
        let mut command = lycosa_command();
        command.args(["lua", "init.lua", &server.address, PASSWORD]).current_dir(server.data_dir());
        server.spawn_with(command);
        server.wait_until_loaded();
        assert_eq!(json!(server.tuples()), rows);
        assert_eq!(server.info()["listen"], server.address);
        assert_eq!(
            fs::read_to_string(server.data_dir().join("pid")).unwrap(),
            server.info()["pid"].to_string()
        );
        server.stop();
    }
    assert_eq!(
        server.logged("box.cfg has feedback_enabled, vinyl_memory, which lycosa has no use for"),
        2
    );
    assert_eq!(server.logged("'starts' is held in memory"), 1);
    assert!(
        !server.data_dir().join("pid").exists() && !server.data_dir().join("control.sock").exists()
    );
}

#[test]
fn three_candidates_with_a_fixed_quorum_form_a_set_from_one_script() {
    let script = "
        box.cfg{listen = arg[1], replication = {unpack(arg, 3)}, election_mode = 'candidate',
                replication_synchro_quorum = 2, replication_timeout = 0.5}
        box.once('first', function()
            box.schema.user.passwd('admin', arg[2])
            box.schema.space.create('test', {id = 512}):create_index('primary')
            box.space.test:insert{1}
            box.schema.user.grant('guest', 'replication')
        end)";
    let mut servers = [(); 3].map(|()| Server::lycosa());
    let addresses = servers.each_ref().map(|server| server.address.clone());
    for server in &mut servers {
        fs::write(server.data_dir().join("init.lua"), script).unwrap();
        let mut command = lycosa_command();
        command.args(["lua", "init.lua", &server.address, PASSWORD]).args(&addresses);
        command.current_dir(server.data_dir());
        server.spawn_with(command);
    }
    for server in &mut servers {
        server.wait_until_loaded();
        wait_until("the first row", || {
            server.client().eval("return box.space.test and box.space.test:len()") == 1
        });
    }
}

#[test]
fn box_cfg_returns_once_a_link_has_stopped_and_shows_its_one_address_as_a_list() {
    let master = Server::lycosa().with_space();
    let mut replica = Server::lycosa().following(&[&master]).started();
    replica.wait_until_writable();
    replica.put(json!([1]));
    replica.stop();
    master.client().insert(SPACE, json!([1])).unwrap();
    let script = format!(
        "box.cfg{{replication = '{}', replication_connect_timeout = 3600}}
         box.cfg{{force_recovery = true, wal_cleanup_delay = 0}}
         print(box.info.status, box.info.replication[1].upstream.status, #box.cfg.replication)
         os.exit()",
        master.uri()
    );
    let (_, output, log) =
        run_in(&replica.data_dir(), lycosa_command().args(["lua", "-e", &script]));
    assert_eq!(output, "orphan\tstopped\t1\n", "{log}");
    assert_has(log, "box.cfg has force_recovery, which lycosa reads only at its start");
}

#[test]
fn a_migration_that_has_failed_is_named_at_each_later_start() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("app")).unwrap();
    fs::write(
        folder.path().join("app/steps.lua"),
        "box.once('good', print) box.once('bad', error, 'midway')",
    )
    .unwrap();
    fs::write(folder.path().join("app/init.lua"), "box.cfg{} require('steps') os.exit()").unwrap();
    let start = || run_in(folder.path(), lycosa_command().args(["lua", "app/init.lua"]));
    assert_eq!(start().0, 1);
    let (status, _, log) = start();
    assert!(status == 0 && !log.contains("good"), "{log}");
    assert_has(log, "box.once(\"bad\") has begun and has not ended");
}

#[test]
fn xlogs_in_a_wal_dir_of_their_own_are_never_left_behind() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("wal")).unwrap();
    fs::write(folder.path().join("wal/00000000000000000000.xlog"), "").unwrap();
    let (status, _, log) =
        run_in(folder.path(), lycosa_command().args(["lua", "-e", "box.cfg{wal_dir = 'wal'}"]));
    assert_has(log, "move the xlogs");
    assert_eq!(status, 1);
}

#[test]
fn an_app_that_fails_or_exits_stops_its_node_with_the_cause() {
    for (script, status, complaint) in [
        ("local x = = 1", 1, "app.lua:1: unexpected symbol"),
        ("require('missing')", 1, "module 'missing' not found"),
        ("while true do end", 1, "slice is exceeded"),
        ("require('fiber').create(os.exit, 7)", 7, "is starting"),
    ] {
        let mut server = Server::lycosa().with_app(script);
        server.spawn();
        assert_eq!(server.wait_for_exit().code(), Some(status), "{script}");
        assert_has(server.log(), complaint);
    }
    assert_has(Server::lycosa().with("app", "none.lua").fail_to_start(), "cannot read none.lua");
}

#[test]
fn an_apps_own_box_cfg_changes_live_options_and_leaves_the_rest_to_the_node() {
    let script =
        "box.cfg{listen = 1, memtx_dir = 'elsewhere', wal_mode = 'none', checkpoint_count = 5}";
    let server = Server::lycosa().with_app(script).started();
    server.wait_for_log(
        "box.cfg has listen, memtx_dir, wal_mode, which the node's own options overrule",
    );
    wait_until("the option", || {
        server.client().eval("return {box.cfg.checkpoint_count, box.cfg.wal_mode}")
            == json!([5, "fsync"])
    });
}

#[test]
fn a_script_that_has_set_a_quorum_is_an_orphan_until_its_new_list_meets_that() {
    let server = Server::lycosa()
        .with_app("box.cfg{replication_connect_timeout = 0.01, replication_sync_timeout = 3600}")
        .started();
    let (mut client, absent) = (server.client(), unused_address());
    let mut status_after =
        |options: String| client.eval(&format!("box.cfg{{{options}}} return box.info.status"));
    assert_eq!(status_after(format!("replication = '{absent}'")), "running");
    assert_eq!(
        status_after(format!("replication = 'a@{absent}', replication_connect_quorum = 1")),
        "orphan"
    );
    assert_eq!(status_after("replication_connect_quorum = 0".into()), "running");
}

#[test]
fn the_console_prints_yaml_and_takes_statements_over_several_lines() {
    let server = Server::lycosa().with_space();
    let input = "box.space.s512:insert{1, 'a'}\nfunction f()\nreturn 2\nend\nf()\nerror('no', 0)\n";
    for node in [server.uri(), server.data_dir().display().to_string()] {
        server.client().delete(SPACE, json!([1])).unwrap();
        let (_, output) = lycosa_with(&["console", &node], input);
        assert_eq!(
            output.replace("\n\n", "\n"),
            "---\n- [1, 'a']\n...\n---\n...\n---\n- 2\n...\n---\n- error: no\n...\n"
                .replace("error: no", "error: 'no'")
        );
    }
}

#[test]
fn the_manual_goes_from_a_script_to_a_call() {
    let page = include_str!("../../../docs/lua.md");
    let mut shell = Shell::new(3301, [unused_address()]);
    let output = shell.run(&format!(
        "cat > init.lua <<'END'\n{}END\n{}",
        blocks(page, "lua")[0],
        blocks(page, "sh")[0]
    ));
    assert_eq!(output.trim(), blocks(page, "text")[0].trim());
}

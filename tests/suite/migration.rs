//! `lycosa switchover`, and the commands of `docs/migration.md`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::sync::{Arc, Mutex};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};

use crate::operations::{fail, lycosa_with, succeed};
use crate::support::client::{AUTH, CALL};
use crate::support::proxy::Proxy;
use crate::support::server::{PASSWORD, Program, lycosa_command, unused_address};
use crate::support::shell::{Shell, blocks};
use crate::support::*;

const MAX_ROWS: u64 = 500_000;
/// It has procedures, a trigger and a fiber in the background.
const APP: &str = include_str!("../lua/migrated.lua");

fn client(address: &str) -> Option<Client> {
    let mut client = Client::connect(address).ok()?;
    client.exchange(AUTH, client.login_body("admin", PASSWORD)).ok()?.outcome().ok().map(|_| client)
}

/// An application that goes on to the next address whenever a write fails. It ends when this is dropped.
struct Application(Arc<Mutex<Vec<(u64, String)>>>);

impl Application {
    fn start(addresses: Vec<String>) -> Self {
        let application = Self(Arc::default());
        let acknowledged = Arc::downgrade(&application.0);
        thread::spawn(move || {
            let mut ids = 0..MAX_ROWS;
            for address in addresses.iter().cycle().take_while(|_| acknowledged.strong_count() > 0)
            {
                let mut client = client(address);
                while let (Some(client), Some(acknowledged)) = (&mut client, acknowledged.upgrade())
                    && let Some(id) = ids.next()
                    && client
                        .exchange(CALL, json!({"34": "add", "33": [id]}))
                        .is_ok_and(|reply| reply.outcome().is_ok())
                {
                    acknowledged.lock().unwrap().push((id, address.clone()));
                }
                thread::sleep(std::time::Duration::from_millis(5));
            }
        });
        application
    }

    /// Waits for new writes to `master`, and checks that it has all that any node has acknowledged.
    #[track_caller]
    fn writes_to(&self, master: &str) {
        let start = self.0.lock().unwrap().len();
        wait_until("writes", || {
            self.0.lock().unwrap()[start..].iter().filter(|(_, at)| at == master).count() > 100
        });
        let acknowledged = BTreeSet::from_iter(self.0.lock().unwrap().iter().map(|(id, _)| *id));
        let held = BTreeSet::from_iter(ids(&client(master).unwrap().tuples(SPACE)));
        assert_eq!(acknowledged.difference(&held).next(), None);
        let totals = || client(master).unwrap().call("totals", json!([])).unwrap();
        let before = totals();
        assert_eq!(before["counted"], before["rows"], "the trigger has counted each row once");
        wait_until("the master's fiber to write", || totals()["beats"] != before["beats"]);
    }
}

/// Starts it with [`APP`], and waits until that has run.
fn serving(server: Server) -> Server {
    let server = server.with_app(APP).started();
    wait_until("the application", || server.client().call("totals", json!([])).is_ok());
    server
}

fn shell_with_app(shell: Shell) -> Shell {
    let mut shell = shell.replacing("secret", PASSWORD);
    shell.run(&format!("cat > app.lua <<'END'\n{APP}END"));
    shell
}

fn the_manual_moves_a_live_replica_set_onto_lycosa_and_back(binary: OsString) {
    let tarantool = || Server::new(Program::Tarantool(binary.clone()));
    let mut master = serving(tarantool());
    let mut replica = serving(tarantool().with("read_only", true).following(&[&master]));
    let addresses =
        vec![master.address.clone(), replica.address.clone(), unused_address(), unused_address()];
    let mut shell = shell_with_app(Shell::new(3301, addresses.clone()).preferring(&binary));
    let [variables, join, switch, retire, go_back, _] =
        blocks(include_str!("../../docs/migration.md"), "sh")[..]
    else {
        panic!("the page has other steps")
    };
    let mut run = |step: &str| shell.run(&format!("{variables}{step}"));
    let (application, [old, new]) =
        (Application::start(addresses.clone()), [&addresses[0], &addresses[2]]);

    for (step, writer) in
        [(join, old), (switch, new), ("lycosa switchover $NEW1 $OLD1", old), (switch, new)]
    {
        run(step);
        application.writes_to(writer);
    }
    [&mut master, &mut replica].into_iter().for_each(Server::stop);
    wait_until("the links to break", || {
        let members = &client(new).unwrap().call("box.info", json!([])).unwrap()[0]["replication"];
        ["1", "2"].iter().all(|id| {
            ["upstream", "downstream"].iter().all(|link| members[id][link]["status"] != "follow")
        })
    });
    run(retire);
    application.writes_to(new);
    run(go_back);
    application.writes_to(old);
    run("lycosa diff $OLD1 $NEW2");
}

#[test]
#[ignore = "needs Tarantool"]
fn the_manual_moves_tarantool_2_onto_lycosa_and_back() {
    the_manual_moves_a_live_replica_set_onto_lycosa_and_back("tarantool".into());
}

#[test]
#[ignore = "needs TARANTOOL_BIN"]
fn the_manual_moves_tarantool_3_onto_lycosa_and_back() {
    the_manual_moves_a_live_replica_set_onto_lycosa_and_back(
        std::env::var_os("TARANTOOL_BIN").unwrap(),
    );
}

#[test]
#[ignore = "needs TARANTOOL_BIN"]
fn the_manual_moves_tarantool_3_with_elections_onto_lycosa() {
    let tarantool = || Server::new(Program::Tarantool(std::env::var_os("TARANTOOL_BIN").unwrap()));
    let mut leader = serving(tarantool());
    let mut follower = serving(tarantool().with("read_only", true).following(&[&leader]));
    leader.configure("read_only", true);
    mesh([&mut leader, &mut follower]);
    follower.configure("election_mode", "manual");
    [&mut leader, &mut follower].into_iter().for_each(|node| node.configure("read_only", false));
    leader.configure("election_mode", "candidate");
    leader.wait_until_writable();
    let addresses =
        vec![leader.address.clone(), follower.address.clone(), unused_address(), unused_address()];
    let mut shell = shell_with_app(Shell::new(3301, addresses.clone()));
    let steps = blocks(include_str!("../../docs/migration.md"), "sh");
    let application = Application::start(addresses.clone());
    application.writes_to(&addresses[0]);

    shell.run(&[steps[0], steps[5]].concat());
    application.writes_to(&addresses[2]);
    for (node, id) in [(&mut leader, 1), (&mut follower, 2)] {
        node.stop();
        shell.run(&format!("{}until lycosa remove-member $NEW1 {id}; do sleep 1; done", steps[0]));
        application.writes_to(&addresses[2]);
    }
}

#[test]
fn a_switchover_to_a_replica_that_does_not_catch_up_leaves_the_master_writable() {
    let patient = || Server::lycosa().with("replication_timeout", 30).with_app(APP);
    let mut master = patient().started();
    let proxy = Proxy::to(&master);
    let replica = patient().with("read_only", true).with("replication", proxy.uri()).started();
    let (old, new) = (master.uri(), replica.uri());
    replica.wait_until_running();
    fail(&["switchover", &old, &new], 1, "must follow each other");
    master.configure("replication", new.clone());
    master.wait_for_upstream(2, "follow");
    fail(&["switchover", &new, &old], 1, "give the current master as the first address");

    assert_eq!(lycosa_with(&["create-user", &old, "watcher"], "pw").0, 0);
    succeed(&["grant", &old, "watcher", "--call", "box.info"]);
    wait_until("the grant to arrive", || {
        let mut watcher = Client::connect(&replica.address).unwrap();
        watcher.log_in("watcher", "pw").and_then(|_| watcher.call("box.info", json!([]))).is_ok()
    });
    fail(&["switchover", &old, &format!("watcher:pw@{}", replica.address)], 1, "cannot configure");
    assert_eq!(master.info()["ro"], false);

    let held = proxy.hold();
    master.client().fill(MAX_ROWS..MAX_ROWS + 10);
    fail(&["switchover", &old, &new, "--timeout", "1"], 1, "stays the master");
    assert_eq!([&master.info()["ro"], &replica.info()["ro"]], [false, true]);
    for signal in [Signal::INT, Signal::HUP] {
        let mut command = lycosa_command();
        let command = command.args(["switchover", &old, &new, "--timeout", "100"]);
        let child = command.stderr(std::process::Stdio::piped()).spawn().unwrap();
        wait_until("a read-only master", || master.info()["ro"] == true);
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_has(
            String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap(),
            "stays the master",
        );
        assert_eq!([&master.info()["ro"], &replica.info()["ro"]], [false, true]);
    }
    drop(held);

    let application = Application::start(vec![master.address.clone(), replica.address.clone()]);
    application.writes_to(&master.address);
    succeed(&["switchover", &old, &new, "--timeout", "100"]);
    assert_eq!(master.vclock()["1"], replica.vclock()["1"]);
    application.writes_to(&replica.address);
    succeed(&["promote", &new]);
    fail(&["switchover", &new, &old], 1, "use `lycosa promote`");
}

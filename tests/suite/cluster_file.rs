//! Nodes that run from Tarantool 3's `config.yaml`, alone and beside Tarantool.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::client::CALL;
use crate::support::server::{PASSWORD, lycosa_command};
use crate::support::shell::blocks;
use crate::support::*;

const NAMES: [&str; 3] = ["shop-a", "shop-b", "shop-c"];
const MAX_ORDERS: u64 = 500_000;

/// The three instances of the manual's example, and the directory that they share.
struct Shop {
    nodes: [Server; 3],
    folder: TempDir,
    text: String,
}

impl Shop {
    fn new(change: impl FnOnce(String) -> String) -> Self {
        let (nodes, folder) = (NAMES.map(|_| Server::lycosa()), tempfile::tempdir().unwrap());
        let example = blocks(include_str!("../../docs/cluster-file.md"), "yaml")[0]
            .replace("secret", PASSWORD);
        let text = (3301..).zip(&nodes).fold(change(example), |text, (port, node)| {
            text.replace(&format!("127.0.0.1:{port}"), &node.address)
        });
        for (name, content) in [
            ("config.yaml", &*text),
            ("app.lua", include_str!("../lua/shop.lua")),
            ("greeter.lua", include_str!("../lua/greeter.lua")),
        ] {
            fs::write(folder.path().join(name), content).unwrap();
        }
        symlink(env!("CARGO_BIN_EXE_lycosa"), folder.path().join("tarantool")).unwrap();
        Self { nodes, folder, text }
    }

    /// Without a `program`, it is lycosa under the name `tarantool`.
    fn spawn(&mut self, at: usize, program: Option<&OsStr>) {
        let mut command =
            Command::new(program.unwrap_or(self.folder.path().join("tarantool").as_os_str()));
        command
            .args(["--name", NAMES[at], "--config", "config.yaml"])
            .env_clear()
            .current_dir(&self.folder)
            .stdin(Stdio::null());
        self.nodes[at].spawn_with(command);
    }

    fn started(mut self, program: Option<&OsStr>) -> Self {
        (0..3).for_each(|at| self.spawn(at, program));
        self.wait_until_whole();
        self
    }

    fn wait_until_whole(&mut self) {
        self.nodes.iter_mut().for_each(Server::wait_until_loaded);
        for node in &self.nodes {
            wait_until("every link", || {
                let members = node.info()["replication"].clone();
                let members = members
                    .as_array()
                    .cloned()
                    .unwrap_or_else(|| members.as_object().unwrap().values().cloned().collect());
                members.iter().filter(|it| it["upstream"]["status"] == "follow").count() == 2
            });
        }
    }

    fn writer(&self) -> &Server {
        wait_for("a writer", || self.nodes.iter().find(|node| node.info()["ro"] == false))
    }

    fn edit(&mut self, old: &str, new: &str) {
        assert!(self.text.contains(old), "{old}");
        self.text = self.text.replace(old, new);
        fs::write(self.folder.path().join("config.yaml"), &self.text).unwrap();
    }
}

fn wait_for_greeting(node: &Server, expected: &str) {
    wait_until("the role", || node.client().call("greet", json!([])) == Ok(json!(expected)));
}

#[test]
fn the_manuals_file_forms_a_set_that_runs_its_code_and_follows_each_reload() {
    let mut shop = Shop::new(|text| text + "vinyl: {memory: 1}\n").started(None);
    wait_until("an order", || shop.writer().client().call("add", json!([1])).is_ok());
    assert_eq!(converged(&shop.nodes.each_ref()), [json!([1, 1])]);
    assert_eq!(shop.nodes[1].info()["replicaset"]["name"], "shop");
    shop.nodes[1].wait_for_log("line 23: vinyl has no effect here");
    wait_for_greeting(&shop.nodes[1], "Hello from shop-b");
    let pid = fs::read_to_string(shop.folder.path().join("var/run/shop-b/tarantool.pid")).unwrap();
    assert_eq!(pid, shop.nodes[1].info()["pid"].to_string());

    shop.edit("Hello", "Hi");
    shop.edit("failover: election", "failover: election\n  timeout: 0.5");
    shop.nodes[0].signal(Signal::HUP);
    wait_for_greeting(&shop.nodes[0], "Hi from shop-a");
    let mut client = shop.nodes[1].client();
    let seen = client.eval(
        "config = require('config')
         config:reload()
         return {greet(), box.cfg.replication_timeout, config:get('replication.timeout'), config:get({'roles_cfg', 'greeter'}),
                 config:info().status, config:instances()['shop-c'].group_name, config:instance_uri('peer', {instance = 'shop-a'}).uri}",
    );
    assert_eq!(
        seen,
        json!(["Hi from shop-b", 0.5, 0.5, {"greeting": "Hi"}, "ready", "main", shop.nodes[0].address])
    );

    for (old, new, complaint) in [
        ("timeout: 0.5", "timeout: soon", "line 10: replication.timeout must be a number"),
        ("{greeting: Hi}", "{greeting: 1}", "greeting must be text"),
    ] {
        shop.edit(old, new);
        assert_has(client.try_eval("config:reload()").unwrap_err().1, complaint);
        assert_eq!(client.eval("return greet()"), "Hi from shop-b");
        shop.edit(new, old);
    }
    shop.edit("roles: [greeter]", "roles: []");
    assert_eq!(
        client.eval("config:reload() return {config:info().status, greet == nil}"),
        json!(["ready", true])
    );
}

#[test]
fn a_file_without_code_leaves_lua_a_sandbox_and_its_leader_moves_the_writes() {
    let mut shop = Shop::new(|text| {
        let text = text
            .replace("app:\n  file: app.lua\nroles: [greeter]\n", "")
            .replace("election", "manual");
        text.replace("      shop:\n", "      shop:\n        leader: shop-b\n")
    })
    .started(None);
    assert_eq!(shop.writer().address, shop.nodes[1].address);
    assert_has(shop.writer().client().try_eval("require('fio')").unwrap_err().1, "not available");
    let [old, new] = [1, 2].map(|at| shop.nodes[at].uri());
    crate::operations::fail(
        &["switchover", &old, &new, "--force"],
        1,
        "takes its role from a YAML file",
    );
    crate::operations::fail(&["set", &new, "read_only=false"], 1, "the YAML file decides it");
    shop.edit("leader: shop-b", "leader: shop-c");
    [1, 2, 0]
        .into_iter()
        .for_each(|at| _ = shop.nodes[at].client().eval("require('config'):reload()"));
    assert_eq!(shop.writer().address, shop.nodes[2].address);

    shop.edit("groups:", "roles: [greeter]\ngroups:");
    assert_has(
        shop.writer().client().try_eval("require('config'):reload()").unwrap_err().1,
        "restart it",
    );
    let mut command = lycosa_command();
    let output = command
        .args(["run", "--config", "config.yaml"])
        .current_dir(&shop.folder)
        .output()
        .unwrap();
    assert_has(
        String::from_utf8(output.stderr).unwrap(),
        "give --name with one of its instances: shop-a, shop-b, shop-c",
    );
    assert_eq!(output.status.code(), Some(2));
}

/// The ids of the orders that were acknowledged, and the nodes that were writable in each term.
type Seen = (Vec<u64>, BTreeMap<u64, BTreeSet<String>>);

/// Adds orders at whichever node takes them, and notes which nodes have been writable in each term.
fn load(addresses: &[String], is_over: &AtomicBool, seen: &Mutex<Seen>) {
    let mut ids = 0..MAX_ORDERS;
    for address in addresses.iter().cycle().take_while(|_| !is_over.load(Ordering::Relaxed)) {
        let Ok(mut client) = Client::connect(address) else { continue };
        _ = client.exchange(crate::support::client::AUTH, client.login_body("admin", PASSWORD));
        let mut call = |function: &str, arguments| {
            client.exchange(CALL, json!({"34": function, "33": arguments})).ok()?.outcome().ok()
        };
        if let Some(info) = call("box.info", json!([])).filter(|info| info[0]["ro"] == false) {
            let term = info[0]["election"]["term"].as_u64().unwrap();
            seen.lock().unwrap().1.entry(term).or_default().insert(address.clone());
            let added = ids.by_ref().take(20).map_while(|id| call("add", json!([id])).map(|_| id));
            let added = Vec::from_iter(added);
            seen.lock().unwrap().0.extend(added);
        }
    }
}

#[test]
#[ignore = "needs TARANTOOL_BIN"]
fn a_set_of_tarantool_3_becomes_lycosa_one_node_at_a_time_and_goes_back() {
    struct Ending<'a>(&'a AtomicBool);
    impl Drop for Ending<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let tarantool = std::env::var_os("TARANTOOL_BIN").unwrap();
    let mut shop =
        Shop::new(|text| text.replace("election\n", "election\n  election_timeout: 1\n"))
            .started(Some(&tarantool));
    let (addresses, is_over, seen) = (
        shop.nodes.each_ref().map(|it| it.address.clone()),
        AtomicBool::new(false),
        Mutex::default(),
    );
    thread::scope(|scope| {
        let _ending = Ending(&is_over);
        scope.spawn(|| load(&addresses, &is_over, &seen));
        let check = |shop: &mut Shop| {
            shop.wait_until_whole();
            let before = seen.lock().unwrap().0.len();
            wait_until("new orders", || seen.lock().unwrap().0.len() > before + 50);
            let acknowledged = BTreeSet::from_iter(seen.lock().unwrap().0.clone());
            let mut writer = shop.writer().client();
            assert_eq!(
                acknowledged.difference(&BTreeSet::from_iter(ids(&writer.tuples(SPACE)))).next(),
                None
            );
            assert_eq!(writer.call("add", json!([MAX_ORDERS, 2])).unwrap_err().0, 239);
            shop.nodes
                .iter()
                .zip(NAMES)
                .for_each(|(node, name)| wait_for_greeting(node, &format!("Hello from {name}")));
        };
        check(&mut shop);
        let replace_each = |shop: &mut Shop, program: Option<&OsStr>| {
            for at in 0..3 {
                shop.nodes[at].stop();
                shop.spawn(at, program);
                check(shop);
                assert_eq!(shop.nodes[at].info()["package"] == "lycosa", program.is_none());
            }
        };
        replace_each(&mut shop, None);
        shop.nodes.iter_mut().for_each(Server::kill);
        (0..3).for_each(|at| shop.spawn(at, None));
        check(&mut shop);
        replace_each(&mut shop, Some(&tarantool));
    });
    let (_, writers) = seen.into_inner().unwrap();
    assert!(writers.len() > 1 && writers.values().all(|writers| writers.len() == 1), "{writers:?}");
    converged(&shop.nodes.each_ref());
}

#[test]
#[ignore = "needs TARANTOOL_BIN"]
fn tarantool_3_opens_what_lycosa_has_founded_and_revokes_what_has_left_the_file() {
    let mut shop = Shop::new(|text| {
        let alone =
            text.lines().filter(|line| !line.contains("shop-b") && !line.contains("shop-c"));
        alone
            .map(|line| format!("{line}\n"))
            .collect::<String>()
            .replace("[replication]", "[super]")
    });
    shop.spawn(0, None);
    shop.nodes[0].wait_until_loaded();
    wait_until("an order", || shop.nodes[0].client().call("add", json!([1])).is_ok());
    shop.nodes[0].stop();
    shop.edit("[super]", "[]");
    shop.spawn(0, std::env::var_os("TARANTOOL_BIN").as_deref());
    shop.nodes[0].wait_until_loaded();
    let has_super =
        "return require('json').encode(box.schema.user.info('repl')):find('super') ~= nil";
    wait_until("the right to go", || shop.nodes[0].client().eval(has_super) == false);
    assert_eq!(shop.nodes[0].tuples(), [json!([1, 1])]);
}

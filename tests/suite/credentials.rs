//! Users, roles and rights that the option `credentials` declares.

use std::fs;

use rustix::process::Signal;

use crate::support::server::{PASSWORD, lycosa_command};
use crate::support::shell::blocks;
use crate::support::*;

/// Three nodes that share one file, as in the manual.
struct Set([Server; 3], String);

impl Set {
    fn start() -> Self {
        let nodes = [(); 3].map(|()| Server::lycosa());
        let example = blocks(include_str!("../../docs/security.md"), "toml")[0].to_owned();
        let text = (1..)
            .zip(&nodes)
            .fold(example, |text, (at, node)| text.replace(&format!("db{at}:3301"), &node.address));
        let mut set = Self(nodes, text);
        set.write();
        for node in &mut set.0 {
            let mut command = lycosa_command();
            command.args([
                "run",
                "--config",
                "../shared.toml",
                "--data-dir",
                ".",
                "--listen",
                &node.address,
            ]);
            command.env("LYCOSA_ADMIN_PASSWORD", PASSWORD).current_dir(node.data_dir());
            node.spawn_with(command);
        }
        set.0.iter_mut().for_each(Server::wait_until_loaded);
        set
    }

    fn write(&self) {
        self.0
            .iter()
            .for_each(|node| fs::write(node.data_dir().join("../shared.toml"), &self.1).unwrap());
    }

    fn reload(&mut self, old: &str, new: &str) {
        assert!(self.1.contains(old), "{old}");
        self.1 = self.1.replace(old, new);
        self.write();
        let leader = self.leader();
        for node in
            [leader].into_iter().chain(self.0.iter().filter(|it| it.address != leader.address))
        {
            let before = node.logged("is reloaded");
            node.signal(Signal::HUP);
            wait_until("the reload", || node.logged("is reloaded") > before);
        }
    }

    fn leader(&self) -> &Server {
        wait_for("a leader", || self.0.iter().find(|node| node.info()["ro"] == false))
    }
}

fn logged_in(server: &Server, user: &str, password: &str) -> Client {
    wait_for("a login", || {
        let mut client = Client::connect(&server.address).unwrap();
        client.log_in(user, password).ok().map(|_| client)
    })
}

#[test]
fn new_nodes_form_a_set_with_declared_users_whose_rights_follow_the_file() {
    let mut set = Set::start();
    set.leader()
        .client()
        .eval("box.schema.space.create('orders', {id = 512}):create_index('primary')");
    let mut shop = logged_in(set.leader(), "shop", "second");
    wait_until("the right on the new space", || shop.insert(SPACE, json!([1])).is_ok());
    assert_eq!(converged(&set.0.each_ref()), [json!([1])]);

    set.leader().client().eval("box.schema.role.grant('clerk', 'alter', 'space', 'orders')");
    set.reload(r#"["read", "write"]"#, r#"["read"]"#);
    wait_until("the right to go", || {
        shop.delete(SPACE, json!([7])).is_err_and(|(code, _)| code == 42)
    });
    assert_eq!(shop.tuples(SPACE), [json!([1])]);
    let rights = "return box.schema.role.info('clerk')";
    assert_eq!(set.leader().client().eval(rights), json!([["read,alter", "space", "orders"]]));
    set.leader().client().eval("box.space.orders:drop() box.schema.space.create('orders')");
    wait_until("the right to return", || {
        set.leader().client().eval(rights) == json!([["read", "space", "orders"]])
    });
    set.reload("second", "third");
    logged_in(set.leader(), "shop", "third");
    let vclock = set.leader().vclock();
    set.reload("third", "third");
    set.leader().client().call("box.info", json!([])).unwrap();
    assert_eq!(set.leader().vclock(), vclock);

    let refusal = set.leader().client().call("box.cfg", json!([{"credentials": {}}])).unwrap_err();
    assert_has(refusal.1, "no call can set it");
    assert!(set.0.iter().all(|node| {
        !["first", "second", "third"].iter().any(|it| node.log().contains(&format!(":{it}@")))
    }));
    assert_eq!(set.leader().client().eval("return box.cfg.credentials == nil"), true);
}

#[test]
fn the_peers_change_their_password_and_lose_no_link() {
    let mut set = Set::start();
    set.leader().client().create_space(SPACE, json!({}));
    converged(&set.0.each_ref());
    let follower = set.0.iter().position(|node| node.info()["ro"] == true).unwrap();
    wait_until("every link", || {
        set.0
            .iter()
            .all(|node| node.info()["replication"].to_string().matches("\"follow\"").count() == 4)
    });
    let ended = |set: &Set| set.0.each_ref().map(|node| node.logged("a relay ended"));
    let before = ended(&set);
    set.reload("first", "fourth");
    set.leader().put(json!([1]));
    assert_eq!((converged(&set.0.each_ref()), ended(&set)), (vec![json!([1])], before));

    set.0.iter().for_each(|node| _ = logged_in(node, "repl", "fourth"));
    let as_admin = Vec::from_iter(set.0.iter().map(Server::uri));
    set.0[follower].client().call("box.cfg", json!([{"replication": as_admin}])).unwrap();
    wait_until("a write", || set.leader().client().insert(SPACE, json!([2])).is_ok());
    assert_eq!((converged(&set.0.each_ref()).len(), ended(&set)), (2, before));
}

#[test]
fn a_mistake_in_a_declaration_stops_the_start_with_its_path() {
    let server = Server::lycosa();
    for (declaration, complaint) in [
        (
            r#"{"users": {"a": {"privileges": [{"permissions": ["wrte"]}]}}}"#,
            "users.a.privileges.permissions: the value must be one of the following strings: 'read', 'write'",
        ),
        (r#"{"users": {"guest": {"password": "hunter2"}}}"#, "users.guest: guest has no password"),
        (
            r#"{"roles": {"a": {"roles": ["b"]}, "b": {"roles": ["a"]}}}"#,
            "roles.a.roles: the role would contain itself",
        ),
        (r#"{"users": {"a": {"roles": ["admin"]}}}"#, "'admin' is a user"),
        (r#"{"user": {}}"#, "user: unknown key; the keys are users, roles"),
    ] {
        let output = server.command().args(["--credentials", declaration]).output().unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert!(text.contains(complaint) && !text.contains("hunter2"), "{text}");
    }
}

#[test]
fn a_declaration_that_cannot_be_applied_is_a_problem_in_status() {
    let mut server = Server::lycosa().started();
    server.client().eval("box.schema.role.create('clerk')");
    server.stop();
    let mut command = server.command();
    command.args(["--credentials", r#"{"users": {"clerk": {}}}"#]);
    server.spawn_with(command);
    server.wait_until_loaded();
    let (status, output) = crate::operations::lycosa_with(&["status", &server.uri()], "");
    assert_has(output, "cannot apply its option credentials: user 'clerk': it is a role");
    assert_eq!(status, 1);
}

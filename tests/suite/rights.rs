//! No right outlives its grant, and nothing passes to the next holder of an id.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::operations::{lycosa_with, succeed};
use crate::support::client::{BEGIN, COMMIT};
use crate::support::server::lycosa_command;
use crate::support::*;

pub fn create_user(server: &Server, name: &str, grant: &[&str]) {
    assert_eq!(lycosa_with(&["create-user", &server.uri(), name], "pw").0, 0);
    if !grant.is_empty() {
        succeed(&[&["grant", &server.uri(), name], grant].concat());
    }
}

pub fn log_in(server: &Server, name: &str) -> Client {
    let mut client = Client::connect(&server.address).unwrap();
    client.log_in(name, "pw").unwrap();
    client
}

fn id_of(server: &Server, name: &str) -> Json {
    server.client().select(304, 2, 0, json!([name])).unwrap()[0][0].clone()
}

#[test]
fn a_connection_of_a_dropped_user_gets_nothing_from_the_next_holder_of_its_id() {
    let master = Server::lycosa().with_space();
    let mut replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    for (successor, rejoins) in [("heir", false), ("old", false), ("heir", true)] {
        create_user(&master, "old", &[]);
        converged(&[&master, &replica]);
        let (id, mut clients) =
            (id_of(&master, "old"), [&master, &replica].map(|it| log_in(it, "old")));
        if rejoins {
            replica.configure("replication", json!([]));
        }
        succeed(&["drop-user", &master.uri(), "old"]);
        create_user(&master, successor, &["--role", "super"]);
        if rejoins {
            replica.configure("replication", master.uri());
            succeed(&["rejoin", &replica.uri()]);
        }
        converged(&[&master, &replica]);
        assert_eq!(id_of(&replica, successor), id);
        for client in &mut clients {
            assert_has(client.select(SPACE, 0, 2, json!([])).unwrap_err().1, "log in again");
            assert_has(client.call("box.info", json!([])).unwrap_err().1, "log in again");
            client.log_in(successor, "pw").unwrap();
            client.tuples(SPACE);
        }
        succeed(&["drop-user", &master.uri(), successor]);
    }
}

#[test]
fn a_connection_outlives_a_new_password_and_a_rejoin() {
    let master = Server::lycosa().with_space();
    create_user(&master, "app", &["--role", "super"]);
    let replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    let mut client = log_in(&replica, "app");
    let auth = json!({"chap-sha1": client::password_hash("other")});
    master.client().update(304, json!([id_of(&master, "app")]), json!([["=", 4, auth]])).unwrap();
    succeed(&["rejoin", &replica.uri()]);
    assert_eq!(client.select(SPACE, 0, 2, json!([])), Ok(Vec::new()));
}

#[test]
fn a_transaction_does_not_commit_into_the_next_holder_of_its_spaces_id() {
    let server = Server::lycosa().with_space();
    let (mut open, mut admin) = (server.client(), server.client());
    open.stream = 1;
    open.request(BEGIN, json!({})).unwrap();
    open.fill([1]);
    admin.delete(288, json!([SPACE, 0])).unwrap();
    admin.delete(280, json!([SPACE])).unwrap();
    admin.create_space(SPACE, json!({}));
    assert_eq!(open.request(COMMIT, json!({})).unwrap_err().0, 97);
    assert_eq!(server.tuples().len(), 0);
}

#[test]
fn nothing_can_be_owned_by_or_granted_on_an_id_that_is_free() {
    let server = Server::lycosa().with_space();
    let mut admin = server.client();
    assert_eq!(admin.insert(280, json!([600, 40, "s", "memtx", 0, {}, []])).unwrap_err().0, 45);
    admin.insert(304, json!([40, 1, "owner", "role", {}])).unwrap();
    for (table, row, key) in [
        (304, json!([41, 40, "owned", "user", {}]), json!([41])),
        (312, json!([1, 0, "user", 40, 128]), json!([0, "user", 40])),
    ] {
        admin.insert(table, row).unwrap();
        assert_has(admin.delete(304, json!([40])).unwrap_err().1, "has objects");
        admin.delete(table, key).unwrap();
    }
    admin.delete(304, json!([40])).unwrap();
}

#[test]
fn a_replicas_temporary_space_does_not_pass_to_the_next_holder_of_its_owners_id() {
    let master = Server::lycosa().with_space();
    create_user(&master, "old", &[]);
    let replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    let space = json!([600, id_of(&master, "old"), "mine", "memtx", 0, {"type": "temporary"}, []]);
    replica.client().insert(280, space).unwrap();
    replica.client().insert(288, json!([600, 0, "pk", "tree", {}, [[0, "unsigned"]]])).unwrap();
    succeed(&["drop-user", &master.uri(), "old"]);
    create_user(&master, "heir", &[]);
    converged(&[&master, &replica]);
    assert_eq!(log_in(&replica, "heir").select(600, 0, 2, json!([])).unwrap_err().0, 42);
}

#[test]
fn a_stream_and_a_replica_get_no_row_that_is_written_after_their_user_has_lost_its_role() {
    for removal in [&["revoke", "repl", "--role", "replication"][..], &["drop-user", "repl"]] {
        let master = Server::lycosa().with_space();
        create_user(&master, "repl", &["--role", "replication"]);
        let uri = format!("repl:pw@{}", master.address);
        let replica = Server::lycosa().with("read_only", true).with("replication", &*uri).started();
        replica.wait_for_upstream(1, "follow");
        master.client().fill([1]);
        let mut tail = lycosa_command();
        tail.args(["tail", &uri, "--content"]).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut tail = tail.spawn().unwrap();
        let mut lines = BufReader::new(tail.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_has(lines.next().unwrap(), "row 1");
        master.client().fill([2]);
        assert!(lines.any(|line| line.contains("row 2")));

        succeed(&[&[removal[0], &master.uri()], &removal[1..]].concat());
        master.client().fill([3]);
        assert!(!lines.any(|line| line.contains("row 3")));
        assert!(!tail.wait().unwrap().success());
        replica.wait_for_upstream(1, "loading");
        assert_eq!(ids(&replica.tuples()), [1, 2]);
    }
}

#[test]
fn a_user_sees_itself_and_its_roles_in_vuser() {
    let server = Server::lycosa().with_space();
    for (id, role) in [(40, "held"), (41, "other")] {
        server.client().insert(304, json!([id, 1, role, "role", {}])).unwrap();
    }
    create_user(&server, "app", &["--role", "held"]);
    let seen = log_in(&server, "app").tuples(305);
    assert_eq!(Vec::from_iter(seen.iter().map(|row| &row[2])), ["public", "held", "app"]);
}

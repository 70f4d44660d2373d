//! `lycosa tail`.

use std::fs;
use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::server::{PASSWORD, Program, lycosa_command, unused_address};
use crate::support::*;
use crate::synchronous::lone_owner;

pub struct Tail(Child, Lines<BufReader<ChildStdout>>);

impl Tail {
    pub fn start(arguments: &[&str]) -> Self {
        let mut command = lycosa_command();
        command.arg("tail").args(arguments).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self(child, lines)
    }

    pub fn line(&mut self) -> Json {
        self.1.next().expect("it has ended").unwrap().parse().unwrap()
    }

    /// Gives what it prints to standard error before it fails, with no further change printed.
    pub fn last_words(mut self) -> String {
        assert!(self.1.next().is_none() && !self.0.wait().unwrap().success());
        std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap()
    }

    fn stop(mut self) {
        kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
        assert!(self.0.wait().unwrap().success() && self.1.next().is_none());
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

#[track_caller]
fn complaint(arguments: &[&str]) -> String {
    let output = lycosa_command().arg("tail").args(arguments).output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(
        !output.status.success() && output.stdout.is_empty() && !text.contains(PASSWORD),
        "{text}"
    );
    text
}

/// Tarantool 2.6 answers a moment before it takes writes.
fn restart(server: &mut Server) {
    server.restart();
    wait_until("a writable server", || server.info()["ro"] == false);
}

pub fn tail_prints_the_content_and_each_change_once_and_says_when_its_position_is_gone(
    program: Program,
) {
    let mut master = Server::new(program).with("checkpoint_count", 1).with_space();
    let (uri, folder, mut client) = (master.uri(), tempfile::tempdir().unwrap(), master.client());
    let file = folder.path().join("position");
    let arguments =
        [&uri, "--content", "--space", "s512", "--position-file", file.to_str().unwrap()];
    client.create_space(513, json!({}));
    client.fill([1]);
    let mut tail = Tail::start(&arguments);
    let row = json!({"space": "s512", "space_id": 512, "operation": "insert", "key": [1], "new": [1, "row 1"]});
    assert_eq!(tail.line(), json!({"content": true, "changes": [row]}));
    client.insert(513, json!([1])).unwrap();
    client.update(SPACE, json!([1]), json!([["=", 1, "new\n"]])).unwrap();
    let line = tail.line();
    let is_ours = matches!(master.program, Program::Lycosa);
    assert_eq!(line["requests"] == true, !is_ours);
    let (part, expected) = match is_ours {
        true => ("old", json!([1, "row 1"])),
        false => ("operations", json!([["=", 1, "new\n"]])),
    };
    assert_eq!((&line["origin"], &line["changes"][0][part]), (&json!(1), &expected));
    tail.stop();
    assert_eq!(fs::read_to_string(&file).unwrap().trim(), line["position"]);

    client.delete(SPACE, json!([1])).unwrap();
    let mut tail = Tail::start(&arguments);
    let mut deletion = json!({"space": "s512", "space_id": 512, "operation": "delete", "key": [1]});
    if is_ours {
        deletion["old"] = json!([1, "new\n"]);
    }
    assert_eq!(tail.line()["changes"], json!([deletion]));
    restart(&mut master);
    master.client().call("box.space.s512:truncate", json!([])).unwrap();
    assert_eq!(tail.line()["changes"][0]["operation"], "truncate");
    tail.stop();
    assert_eq!(master.client().tuples(320).len(), 1);

    let mut forgetful =
        Server::new(master.program.clone()).with("checkpoint_count", 1).with_space();
    assert_has(
        complaint(&[&forgetful.uri(), "--position-file", arguments[5]]),
        "is of replica set",
    );
    assert_has(complaint(&[&uri, "--after", "1:999999"]), "has lost rows");
    for id in 0..3 {
        forgetful.client().fill([id]);
        restart(&mut forgetful);
        forgetful.snapshot();
    }
    wait_until("old xlogs to go", || forgetful.files("xlog").len() <= 2);
    assert_has(complaint(&[&forgetful.uri(), "--after", "1:1"]), "are gone");
}

#[test]
fn on_lycosa_tail_prints_the_content_and_each_change_once_and_says_when_its_position_is_gone() {
    tail_prints_the_content_and_each_change_once_and_says_when_its_position_is_gone(
        Program::Lycosa,
    );
}

#[test]
fn tail_prints_a_synchronous_write_that_is_confirmed_and_never_one_that_is_undone() {
    let mut owner = lone_owner();
    owner.client().fill([1]);
    let mut tail = Tail::start(&[&owner.uri(), "--content", "--space", "s512"]);
    assert_eq!(tail.line()["changes"][0]["key"], json!([1]));
    owner.configure("replication_synchro_quorum", 2);
    let undone = owner.begin_write(SPACE, 2);
    assert_eq!(owner.time_out(undone).0, 216);
    let confirmed = owner.begin_write(SPACE, 3);
    owner.configure("replication_synchro_quorum", 1);
    confirmed.outcome().unwrap();
    assert_eq!(tail.line()["changes"][0]["key"], json!([3]));
    tail.stop();
}

#[test]
fn what_keeps_tail_from_starting_is_named_with_its_remedy() {
    let (master, file) = (Server::lycosa().with_space(), tempfile::NamedTempFile::new().unwrap());
    assert_has(complaint(&[&master.address]), "the role 'replication'");
    assert_has(complaint(&[&master.uri(), "--space", "s9"]), "Space 's9' does not exist");
    assert_has(complaint(&[&format!("admin:{PASSWORD}@{}", unused_address())]), "refused");
    assert_has(
        complaint(&[&master.uri(), "--position-file", file.path().to_str().unwrap()]),
        "remove it to start afresh",
    );
    assert_has(
        complaint(&[&master.uri(), "--position-file", "/nonexistent/position"]),
        "cannot write /nonexistent/position",
    );
}

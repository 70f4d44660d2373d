//! Commands that overwrite, round and skip nothing.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use crate::operations::{lycosa_with, succeed};
use crate::support::client::REPLACE;
use crate::support::server::lycosa_command;
use crate::support::*;

#[test]
fn a_generated_key_never_overwrites() {
    let server = Server::lycosa().started();
    let (uri, mut client) = (server.uri(), server.client());
    succeed(&["create-space", &uri, "notes", "id:unsigned"]);
    client.fill([2, 7]);
    succeed(&["alter-space", &uri, "notes", "--auto-increment"]);
    let generate =
        |client: &mut Client| client.request(REPLACE, json!({"16": SPACE, "33": [null]}));
    assert_eq!(generate(&mut client), Ok(json!([[8]])));
    client.request(REPLACE, json!({"16": 285, "33": [1, 1]})).unwrap();
    assert_eq!(generate(&mut client), Ok(json!([[9]])));
}

#[test]
fn an_import_writes_every_line_before_a_bad_one_and_none_after_it() {
    let server = Server::lycosa().with_space();
    let line = |id| if id == 700 { "[\"bad\"]\n".to_owned() } else { format!("[{id}]\n") };
    let input: String = (1..2000).map(line).collect();
    let (status, output) = lycosa_with(&["import", &server.uri(), "--space", "s512"], &input);
    assert_has(output, "line 700, with 699 tuples imported");
    assert_eq!((status, ids(&server.tuples())), (1, Vec::from_iter(1..700)));
}

#[test]
fn an_import_keeps_every_digit_of_an_integer() {
    let (server, digits) = (Server::lycosa().with_space(), "123456789012345678901234");
    assert_eq!(
        lycosa_with(&["import", &server.uri(), "--space", "s512"], &format!("[1, {digits}]")).0,
        0
    );
    assert_eq!(server.tuples(), [json!([1, crate::releases::decimal(digits)])]);
}

#[test]
fn a_long_key_names_its_own_row() {
    let server = Server::lycosa().started();
    succeed(&["create-space", &server.uri(), "n", "k:number"]);
    for row in [r#"[123456789012345678901234, "own"]"#, r#"[123456789012346000000000, "other"]"#] {
        succeed(&["put", &server.uri(), "n", row]);
    }
    assert_has(succeed(&["delete", &server.uri(), "n", "123456789012345678901234"]), "own");
}

#[test]
fn a_consumer_that_dies_gets_the_lines_that_it_has_not_taken() {
    let pipe = || std::io::pipe().map(|(ours, its)| (ours.into(), its.into())).unwrap();
    let socket = || UnixStream::pair().map(|(ours, its)| (ours.into(), its.into())).unwrap();
    let ways: [fn() -> (OwnedFd, OwnedFd); 2] = [pipe, socket];
    for connect in ways {
        let server = Server::lycosa().with_space();
        let file = server.data_dir().with_file_name("position");
        std::fs::write(&file, format!("1:{}", server.vclock()["1"])).unwrap();
        server.client().fill(1..=50);
        let consume = |count| {
            let (ours, its) = connect();
            let arguments = ["tail", &server.uri(), "--position-file", file.to_str().unwrap()];
            let mut tail = lycosa_command().args(arguments).stdout(its).spawn().unwrap();
            // Byte by byte, so that it takes nothing of the next line.
            let lines = BufReader::with_capacity(1, File::from(ours)).lines().take(count);
            let lines: Vec<_> = lines.map(Result::unwrap).collect();
            server.client().fill([100 + count as u64]);
            assert!(tail.wait().unwrap().success());
            lines
        };
        assert_has(&consume(1)[0], "row 1\"");
        for (id, line) in (2..).zip(consume(49)) {
            assert_has(line, &format!("row {id}\""));
        }
    }
}

#[test]
fn a_transactions_generated_key_does_not_overwrite_a_row_that_is_written_before_its_commit() {
    let server = Server::lycosa().started();
    succeed(&["create-space", &server.uri(), "notes", "id:unsigned", "--auto-increment"]);
    let mut open = server.client();
    open.stream = 1;
    open.request(client::BEGIN, json!({})).unwrap();
    open.call("box.space.notes:replace", json!([[null, "late"]])).unwrap();
    succeed(&["put", &server.uri(), "notes", r#"[1, "first"]"#]);
    assert_eq!(open.request(client::COMMIT, json!({})).unwrap_err().0, 97);
}

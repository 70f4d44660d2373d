//! `lycosa check`, and the switchover that it holds back.

use std::ffi::OsString;

use crate::operations::{fail, lycosa_with, succeed};
use crate::support::server::Program;
use crate::support::*;

/// The index is none.
const OBSTACLES: &str = "
    box.schema.func.create('fast.add', {language = 'C'})
    box.schema.space.create('places'):create_index('primary')
    box.space.places:create_index('near', {type = 'rtree', unique = false, parts = {2, 'array'}})";

#[track_caller]
fn assert_finds(arguments: &[&str], expected: &[&str]) {
    let (status, output) = lycosa_with(&[&["check"], arguments].concat(), "");
    expected.iter().for_each(|text| assert_has(&output, text));
    assert_eq!(
        (status, output.matches("would not work: ").count()),
        (i32::from(!expected.is_empty()), expected.len()),
        "{output}"
    );
}

#[test]
fn a_directory_shows_its_obstacles_whether_its_node_runs_or_not() {
    let mut server = Server::lycosa().with_space();
    let directory = server.data_dir().display().to_string();
    assert_finds(&[&directory], &[]);
    server.client().eval(OBSTACLES);
    let expected = ["the function \"fast.add\" is in C"];
    assert_finds(&[&directory], &expected);
    server.stop();
    assert_finds(&[&directory], &expected);
    assert_finds(
        &[&directory, "--memtx-memory", "1000"],
        &[expected[0], "memtx_memory would be 1000"],
    );
}

fn a_live_tarantool_is_checked_and_keeps_the_writes_unless_forced(binary: OsString) {
    let app = "local function later() return require('csv') end -- require('swim')";
    let mut master = Server::new(Program::Tarantool(binary)).started();
    let mut replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    assert_finds(&[&master.uri()], &[]);
    std::fs::write(master.data_dir().join("report.lua"), app).unwrap();
    master.client().eval(&format!(
        "{OBSTACLES}
         require('report')
         box.execute('CREATE VIEW \"v\" AS SELECT 1')
         box.schema.space.create('cold', {{engine = 'vinyl'}}):create_index('primary')
         box.space.cold:insert{{1, ('x'):rep(500000)}}"
    ));
    let expected = [
        "is in C",
        "requires the module 'csv'",
        "\"v\" is an SQL view",
        "has run SQL",
        "would be 400000",
    ];
    assert_finds(&[&master.uri(), "--memtx-memory", "400000"], &expected);

    master.configure("read_only", true);
    mesh([&mut master, &mut replica]);
    master.configure("read_only", false);
    master.wait_until_writable();
    fail(&["switchover", &master.uri(), &replica.uri()], 1, "--force");
    assert_eq!(master.info()["ro"], false);
    succeed(&["switchover", &master.uri(), &replica.uri(), "--force"]);
    assert_eq!(replica.info()["ro"], false);
}

#[test]
#[ignore = "needs Tarantool"]
fn tarantool_2_is_checked_and_keeps_the_writes_unless_forced() {
    a_live_tarantool_is_checked_and_keeps_the_writes_unless_forced("tarantool".into());
}

#[test]
#[ignore = "needs TARANTOOL_BIN"]
fn tarantool_3_is_checked_and_keeps_the_writes_unless_forced() {
    a_live_tarantool_is_checked_and_keeps_the_writes_unless_forced(
        std::env::var_os("TARANTOOL_BIN").unwrap(),
    );
}

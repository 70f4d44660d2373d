//! `lycosa bench`: what it reports, what it refuses, and what it leaves behind.

use std::io::{BufRead, BufReader};
use std::process::{Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::server::{PASSWORD, Program, lycosa_command, unused_address};
use crate::support::*;

const BENCH_SPACE: u32 = 60_000;

fn bench(address: &str, arguments: &str) -> Output {
    lycosa_command().args(["bench", address]).args(arguments.split(' ')).output().unwrap()
}

#[track_caller]
fn printed(address: &str, arguments: &str) -> String {
    let output = bench(address, arguments);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn report(address: &str, arguments: &str) -> Json {
    serde_json::from_str(&printed(address, &format!("{arguments} --json"))).unwrap()
}

#[track_caller]
fn complaint(address: &str, arguments: &str) -> String {
    let output = bench(address, arguments);
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty(), "{text}");
    assert!(!text.contains(PASSWORD), "{text}");
    text
}

fn has_space(server: &Server) -> bool {
    ids(&server.client().tuples(280)).contains(&BENCH_SPACE.into())
}

/// The spaces are large enough for the server to interleave its descents.
pub fn every_operation_is_counted_and_the_lag_is_reported(program: Program) {
    let master = Server::new(program.clone()).started();
    let replica = Server::new(program).following(&[&master]).started();
    for keys in ["integer", "string"] {
        let before = master.vclock()["1"];
        let options = format!(
            "--keys {keys} --rows 6001 --tuple-size 200 --requests 9001 --mix select=4,scan,replace=2,update=2 \
             --skew 0.99 --scan-length 7 --connections 3 --threads 2 --depth 50 --replica {}",
            replica.address
        );
        let report = report(&master.uri(), &options);
        let count = |operation: &str| report["operations"][operation]["count"].as_u64().unwrap();
        assert_eq!(["select", "scan", "replace", "update"].map(count).iter().sum::<u64>(), 9001);
        assert_eq!(report["fill"]["latency"]["count"], 6001);
        let definitions = if keys == "integer" { 2 } else { 4 };
        let written = master.vclock()["1"] - before - 6001 - count("replace") - count("update");
        // The space is created and dropped. lycosa also raises `max_id`, once.
        assert!((2 * definitions..=2 * definitions + 1).contains(&written), "{written}");
        let latency =
            ["p50_us", "p99_us", "max_us"].map(|name| report["latency"][name].as_f64().unwrap());
        assert!(latency[0] > 0.0 && latency.is_sorted(), "{latency:?}");
        assert_eq!(report["replicas"][0]["address"], replica.address);
        assert!(report["replicas"][0]["delay"]["count"].as_u64() > Some(0));
        assert!(!has_space(&master));
    }
}

#[test]
fn against_lycosa_every_operation_is_counted_and_the_lag_is_reported() {
    every_operation_is_counted_and_the_lag_is_reported(Program::Lycosa);
}

#[test]
fn a_fixed_rate_is_never_exceeded_and_one_out_of_reach_is_named() {
    let server = Server::lycosa().started();
    let report = report(&server.uri(), "--rows 100 --rate 1000 --requests 201");
    assert!(report["seconds"].as_f64() >= Some(0.2), "{report}");

    let table =
        printed(&server.uri(), "--rows 100 --rate 1e9 --requests 500 --depth 1 --connections 1");
    assert_has(&table, "p99.9 µs");
    assert_has(&table, "The rate of 1,000,000,000 a second was not reached");
    // All were due at once, so the last has waited for the whole run.
    let report = self::report(
        &server.uri(),
        "--rows 100 --rate 1e9 --requests 5000 --depth 1 --connections 1",
    );
    let [longest, seconds] =
        [&report["latency"]["max_us"], &report["seconds"]].map(|n| n.as_f64().unwrap());
    assert!(longest > 0.5e6 * seconds && report["rate_reached"] == false, "{report}");
    // What was due before the end is sent after it, though not without limit.
    let options = "--rows 100 --rate 1e6 --duration 0.001 --depth 1 --connections 1";
    assert!(self::report(&server.uri(), options)["latency"]["count"].as_u64() > Some(100));
}

#[test]
fn a_wrong_or_missing_tuple_ends_the_run() {
    let server = Server::lycosa().started();
    let (uri, mut client) = (server.uri(), server.client());
    printed(&uri, "--rows 3 --requests 1 --keep");
    let read = "--rows 3 --no-fill --requests 100 --mix select";
    printed(&uri, read);
    let key = json!([client.tuples(BENCH_SPACE)[1][0]]);
    client.update(BENCH_SPACE, key.clone(), json!([[":", 2, 9, 1, "!"]])).unwrap();
    assert_has(complaint(&uri, read), &format!("wrong reply: select of the key {}", key[0]));
    assert_has(
        complaint(&uri, "--rows 3 --no-fill --requests 100 --mix scan"),
        "wrong reply: scan",
    );
    client.delete(BENCH_SPACE, key).unwrap();
    assert_has(complaint(&uri, read), "gave []");
    printed(&uri, "--rows 2 --tuple-size 50 --requests 100 --mix scan");
    assert!(!has_space(&server), "a run that fills starts afresh, and leaves nothing");
}

#[test]
fn what_stands_in_the_way_is_named_with_its_remedy_and_no_data_is_touched() {
    let mut server = Server::lycosa().with_space();
    let (uri, stranger) = (server.uri(), Server::lycosa().started());
    server.client().fill(0..3);
    let small = |more: &str| complaint(&uri, &format!("--rows 10 --requests 10 {more}"));
    assert_has(small("--space s512"), "is left alone; name another with --space");
    assert_has(small("--no-fill --keep"), "fill it first");
    assert_has(small("--tuple-size 5"), "--tuple-size must be 12 or more");
    assert_has(small("--tuple-size 2000000"), "memtx_max_tuple_size");
    assert_has(small("--mix read=1"), "the operations are select, scan, replace, update and call");
    assert_has(small("--rate NaN"), "expected a number from");
    assert_has(small(&format!("--timeout 0.5 --replica {}", stranger.address)), "does it follow");
    assert_has(complaint(&server.address, "--rows 1"), "give user:password@");
    assert_has(
        complaint(&format!("admin:{PASSWORD}@{}", unused_address()), "--rows 1"),
        "cannot connect",
    );
    assert_has(complaint(&format!("admin:{PASSWORD}@host"), "--rows 1"), "does not end in a port");
    server.configure("read_only", true);
    assert_has(small("--depth 1"), "load a writable member");
    assert!(!has_space(&server));
    assert_eq!(ids(&server.tuples()), [0, 1, 2]);
}

#[test]
fn an_interrupted_run_reports_and_a_stalled_or_dead_server_ends_one() {
    let mut server = Server::lycosa().started();
    let running = |server: &Server, timeout| {
        let mut command = lycosa_command();
        command.args(["bench", &server.uri(), "--timeout", timeout]);
        command.args(["--rows", "10", "--rate", "100", "--duration", "1000"]);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.starts_with("running: ") && line.contains(" answered")));
        (child, lines)
    };
    let (child, _lines) = running(&server, "100");
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && !has_space(&server));
    assert_has(String::from_utf8_lossy(&output.stdout), "every reply checked");

    let (mut child, lines) = running(&server, "2");
    server.signal(Signal::STOP);
    assert_has(lines.last().unwrap(), "none has come for 2s; raise --timeout");
    assert_eq!(child.wait().unwrap().code(), Some(1));
    server.signal(Signal::CONT);

    let (mut child, lines) = running(&server, "1000");
    server.signal(Signal::STOP);
    wait_until("a second signal to end it", || {
        kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
        child.try_wait().unwrap().is_some()
    });
    assert_has(lines.last().unwrap(), "may be left");
    server.signal(Signal::CONT);

    let (mut child, lines) = running(&server, "100");
    server.kill();
    assert_has(lines.last().unwrap(), "error: ");
    assert_eq!(child.wait().unwrap().code(), Some(1));
}

//! crud through a router, in front of two replica sets of one member.

use std::time::{Duration, Instant};

use crate::process::cpu_time;
use crate::stages::Trial;
use crate::support::client::{CALL, encode};
use crate::support::crud::{CHECKOUTS, CrudCluster, crud};
use crate::support::server::Program;
use crate::support::{Json, json};
use crate::table::Figure;

const SCHEMA: &str = "
    local format = {{'id', 'unsigned'}, {'bucket_id', 'unsigned'}, {'text', 'string'}}
    local space = box.schema.space.create('bench', {format = format})
    space:create_index('primary')
    space:create_index('bucket_id', {parts = {'bucket_id'}, unique = false})";
const CONNECTIONS: usize = 4;
/// Each connection has two such batches in flight.
const BATCH: usize = 64;
/// So many requests are made beforehand, and sent in turn.
const REQUESTS: u64 = 1 << 16;

fn row(key: u64) -> Json {
    json!([key, null, "x".repeat(80)])
}

pub(crate) fn sharded(trial: &mut Trial) {
    let (program, count) = (&trial.contender.program, u64::from(trial.rows).div_ceil(10));
    let has_crud = CHECKOUTS.iter().all(|name| std::env::var_os(name).is_some());
    if matches!(program, Program::Tarantool(_))
        && (!has_crud || trial.contender.name.contains(" 2."))
    {
        return eprintln!(
            "skipped: crud takes Tarantool 3, and checkouts in {}",
            CHECKOUTS.join(", ")
        );
    }
    let CrudCluster { cluster, router } = CrudCluster::start(program, SCHEMA, |server| {
        server.set("wal_mode", "write");
        server.set("readahead", 1 << 20);
        server.set("net_msg_max", 8192);
    });
    let (mut client, patiently) = (router.client(), json!({"timeout": 60}));
    for first in (0..count).step_by(1000) {
        let rows = Vec::from_iter((first..count.min(first + 1000)).map(row));
        assert!(crud(&mut client, "replace_many", json!(["bench", rows, patiently]))[1].is_null());
    }
    assert_eq!(crud(&mut client, "len", json!(["bench"]))[0], count);

    type Arguments = fn(u64) -> Json;
    let loads: [(_, _, Arguments); 3] = [
        ([Figure::RoutedGet, Figure::RoutedGetCpu], "get", |key| json!(["bench", key])),
        ([Figure::RoutedWrite, Figure::RoutedWriteCpu], "replace", |key| {
            json!(["bench", row(key)])
        }),
        (
            [Figure::RoutedSelect, Figure::RoutedSelectCpu],
            "select",
            |key| json!(["bench", [[">=", "id", key]], {"first": 10}]),
        ),
    ];
    for ([rate, cpu], function, arguments) in loads {
        let request = |number: u64| {
            let mut payload = Vec::new();
            encode(&json!({"0": CALL, "1": number}), &mut payload);
            let key = number.wrapping_mul(2_654_435_761) % count;
            encode(&json!({"34": format!("crud.{function}"), "33": arguments(key)}), &mut payload);
            payload
        };
        let requests = Vec::from_iter((0..REQUESTS).map(request));
        let (mut requests, mut clients) =
            (requests.iter().cycle(), [(); CONNECTIONS].map(|()| router.client()));
        let mut send = |client: &mut crate::support::Client| {
            requests.by_ref().take(BATCH).for_each(|request| client.queue_payload(request));
            client.flush().unwrap();
        };
        let used = || {
            cpu_time(&router)
                + cluster
                    .places()
                    .into_iter()
                    .map(|at| cpu_time(cluster.node(at)))
                    .sum::<Duration>()
        };
        let (before, started, mut answered) = (used(), Instant::now(), 0);
        clients.iter_mut().for_each(&mut send);
        while started.elapsed() < trial.duration {
            for client in &mut clients {
                send(client);
                for _ in 0..BATCH {
                    // The last value of a reply is its error, which must be nil.
                    assert_eq!(client.receive_bytes().unwrap().last(), Some(&0xc0));
                }
                answered += BATCH;
            }
        }
        let (took, spent) = (started.elapsed().as_secs_f64(), (used() - before).as_secs_f64());
        (trial.record)(rate, answered as f64 / took / 1000.0);
        (trial.record)(cpu, 1e6 * spent / answered as f64);
    }
}

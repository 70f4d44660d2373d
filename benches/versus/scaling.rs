//! Operations whose cost must not depend on what they do not touch, each at some size and at ten times that.
//!
//! Each figure is compared with lycosa's own at the other size, so no peer runs this.

use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::process::cpu_time;
use crate::stages::Trial;
use crate::support::client::{BEGIN, COMMIT, DELETE, INSERT, REPLACE, SELECT, SUBSCRIBE, WATCH};
use crate::support::server::Program;
use crate::support::{Client, Json, SPACE, Server, json, wait_for, wait_until};
use crate::table::Figure;

/// It gives the microseconds of one operation at a size.
type Case = fn(&Trial, u32) -> f64;

const FIRST_ID: u32 = 1000;
const REPEATS: u32 = 1000;

pub(crate) fn scaling(trial: &mut Trial) {
    use Figure::*;
    if !matches!(trial.contender.program, Program::Lycosa) {
        return;
    }
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let cases: [(Case, u32, [Figure; 2]); 7] = [
        (transaction, 100, [BesideFewSpaces, BesideManySpaces]),
        (behind_queue, 16_000, [BehindShortQueue, BehindLongQueue]),
        (schema_change, 500, [BesideFewIdle, BesideManyIdle]),
        (system_rows, 1000, [AmongFewObjects, AmongManyObjects]),
        (lua_schema_change, 1000, [LuaAmongFewObjects, LuaAmongManyObjects]),
        (subscription, 100_000, [AfterShortXlog, AfterLongXlog]),
        (mesh, 3, [InSmallMesh, InLargeMesh]),
    ];
    for (case, size, figures) in cases {
        for (figure, size) in figures.into_iter().zip([size, 10 * size]) {
            let micros = case(trial, size);
            trial.record(figure, micros);
        }
    }
}

/// The first run is left out, since it may prepare what all later ones use.
fn micros_for_each(count: u32, mut operation: impl FnMut(u32)) -> f64 {
    operation(0);
    let started = Instant::now();
    (1..=count).for_each(operation);
    1e6 * started.elapsed().as_secs_f64() / f64::from(count)
}

fn succeed(client: &mut Client, requests: impl IntoIterator<Item = (u32, Json)>) {
    client.pipeline(requests).into_iter().for_each(|outcome| _ = outcome.unwrap());
}

fn replace_in_transaction(client: &mut Client, space: u32) {
    client.stream = 1;
    let replace = (REPLACE, json!({"16": space, "33": [1]}));
    succeed(client, [(BEGIN, json!({})), replace, (COMMIT, json!({}))]);
}

fn transaction(trial: &Trial, spaces: u32) -> f64 {
    let server = trial.server().started();
    let mut client = server.client();
    (0..spaces).for_each(|number| client.create_space(FIRST_ID + number, json!({})));
    micros_for_each(REPEATS, |number| {
        replace_in_transaction(&mut client, FIRST_ID + number % spaces)
    })
}

fn behind_queue(trial: &Trial, writes: u32) -> f64 {
    let mut server = trial.server().with("replication_synchro_timeout", 1000).with_space();
    let mut client = server.client();
    client.create_space(FIRST_ID, json!({"is_sync": true}));
    client.call("box.ctl.promote", json!([])).unwrap();
    server.configure("replication_synchro_quorum", 2);
    let writers = (0..writes).step_by(1000).map(|first| {
        let mut writer = server.client();
        for key in first..first + 1000 {
            writer.queue(INSERT, json!({"16": FIRST_ID, "33": [key]}));
        }
        writer.flush().map(|()| writer).unwrap()
    });
    let _writers = Vec::from_iter(writers);
    wait_until("the writes to wait", || server.info()["synchro"]["queue"]["len"] == writes);
    let read = |space| (SELECT, json!({"16": space, "17": 0, "18": 10, "20": 2, "32": []}));
    micros_for_each(REPEATS, |_| {
        client.stream = 0;
        succeed(&mut client, [read(FIRST_ID)]);
        client.stream = 1;
        succeed(&mut client, [(BEGIN, json!({})), read(SPACE), (COMMIT, json!({}))]);
    })
}

fn schema_change(trial: &Trial, connections: u32) -> f64 {
    let server = trial.server().started();
    // The connectors of Tarantool 2.10 and later watch this key.
    let idle = (0..connections).map(|_| {
        let mut client = server.client();
        client.exchange(WATCH, json!({"87": "box.shutdown"})).map(|_| client).unwrap()
    });
    let (_idle, mut client) = (Vec::from_iter(idle), server.client());
    micros_for_each(100, |number| client.create_space(FIRST_ID + number, json!({})))
}

/// Gives the rows of a space with an index, a sequence and a grant, of a function, and of a key in `_schema`.
fn objects(id: u32) -> [(u32, Json, Json); 7] {
    let (name, no_options) = (format!("s{id}"), json!({}));
    let function = json!([
        id,
        1,
        name,
        0,
        "LUA",
        "",
        "function",
        [],
        "any",
        "none",
        "none",
        false,
        false,
        true,
        ["LUA"],
        no_options,
        "",
        "",
        ""
    ]);
    [
        (280, json!([id]), json!([id, 1, name, "memtx", 0, {}, []])),
        (288, json!([id, 0]), json!([id, 0, "primary", "tree", {}, [[0, "unsigned"]]])),
        (284, json!([id]), json!([id, 1, name, 1, 1, 1000, 1, 0, false])),
        (340, json!([id]), json!([id, id, true, 0, ""])),
        (312, json!([0, "space", id]), json!([1, 0, "space", id, 1])),
        (296, json!([id]), function),
        (272, json!([name]), json!([name])),
    ]
}

fn with_objects(trial: &Trial, count: u32) -> (Server, Client) {
    let server = trial.server().started();
    let mut client = server.client();
    (0..count).for_each(|number| create(&mut client, FIRST_ID + number));
    (server, client)
}

fn create(client: &mut Client, id: u32) {
    succeed(client, objects(id).map(|(space, _, row)| (INSERT, json!({"16": space, "33": row}))));
}

fn system_rows(trial: &Trial, count: u32) -> f64 {
    let (_server, mut client) = with_objects(trial, count);
    micros_for_each(REPEATS, |_| {
        create(&mut client, FIRST_ID + count);
        let rows = objects(FIRST_ID + count).into_iter().rev();
        succeed(&mut client, rows.map(|(space, key, _)| (DELETE, json!({"16": space, "32": key}))));
    })
}

fn lua_schema_change(trial: &Trial, count: u32) -> f64 {
    let (_server, mut client) = with_objects(trial, count);
    let code = "local space = box.schema.create_space('new')
        space:create_index('primary', {sequence = true})
        box.schema.user.grant('guest', 'read', 'space', 'new')
        space:drop()";
    micros_for_each(100, |_| _ = client.eval(code))
}

fn subscription(trial: &Trial, rows: u32) -> f64 {
    let server = trial.server().with_space();
    server.client().fill(0..rows.into());
    let (info, uuid) = (server.info(), "00000000-0000-0000-0000-000000000001");
    let from = json!({"1": info["lsn"].as_u64().unwrap() - 1});
    let body = json!({"36": uuid, "37": info["cluster"]["uuid"], "38": from, "80": true});
    micros_for_each(20, |_| {
        let mut reader = server.client();
        reader.exchange(SUBSCRIBE, body.clone()).unwrap();
        while reader.receive().unwrap().header["0"] != INSERT {}
    })
}

/// Gives the CPU time of one member for one synchronous write.
fn mesh(trial: &Trial, members: u32) -> f64 {
    let server = || trial.server().with("replication_timeout", 1);
    let mut nodes = vec![server().started()];
    for _ in 1..members {
        nodes.push(server().with("read_only", true).following(&[&nodes[0]]).started());
    }
    let all = Vec::from_iter(nodes.iter().map(Server::uri));
    nodes.iter_mut().for_each(|node| node.configure("replication", all.clone()));
    let mut client = nodes[0].client();
    client.create_space(SPACE, json!({"is_sync": true}));
    wait_for("a leader", || client.call("box.ctl.promote", json!([])).ok());
    let used = || nodes.iter().map(cpu_time).sum::<Duration>();
    let (before, started, mut writes) = (used(), Instant::now(), 0);
    while started.elapsed() < trial.duration.max(Duration::from_secs(3)) {
        writes += 1;
        client.insert(SPACE, json!([writes])).unwrap();
    }
    1e6 * (used() - before).as_secs_f64() / f64::from(writes * members)
}

//! lycosa beside a real Tarantool: Debian's 2.6 in CI, and the 3.x that `TARANTOOL_BIN` names.

use std::fs;
use std::time::Instant;

use crate::growing_xlog::{ROW_BYTES, ROWS_EACH, TRANSACTIONS};
use crate::support::client::{DELETE, REPLACE, SELECT, UPDATE, UPSERT};
use crate::support::load::Load;
use crate::support::server::Program;
use crate::support::*;
use crate::{gaps, growing_xlog, own_rows, reconfiguration};

macro_rules! with_both_releases {
    ($($test:ident),* $(,)?) => {
        mod tarantool_2 {
            $(#[test]
            #[ignore = "needs Debian's tarantool 2.6"]
            fn $test() { super::$test(super::Program::Tarantool("tarantool".into())) })*
        }
        mod tarantool_3 {
            $(#[test]
            #[ignore = "needs a Tarantool 3 binary in TARANTOOL_BIN"]
            fn $test() { super::$test(super::Program::Tarantool(std::env::var_os("TARANTOOL_BIN").expect("TARANTOOL_BIN"))) })*
        }
    };
}

with_both_releases!(
    lycosa_joins_and_follows_tarantool_under_load,
    tarantool_joins_and_follows_lycosa_under_load,
    two_masters_exchange_rows_and_ddl_whichever_founded_the_set,
    each_recovers_the_others_directory_back_and_forth,
    random_requests_on_either_master_leave_both_with_the_same_bytes,
    mixed_transactions_pass_through_lycosa_whole_and_without_their_local_rows,
    net_box_reads_the_schema_and_the_data,
    lycosa_gets_its_own_lost_rows_back_from_tarantool,
    tarantool_gets_its_own_lost_rows_back_from_lycosa,
    a_gap_is_retried_in_both_directions,
    reconfiguring_keeps_a_working_link_to_tarantool,
    a_relay_reads_the_growing_xlog_of_tarantools_transactions,
    a_synchronous_write_stops_the_link_instead_of_being_shown_unconfirmed,
    a_replica_of_a_million_rows_joins_follows_is_killed_and_ends_identical,
);

fn join_under_load(master: Program, replica: Program) {
    let master = Server::new(master).with_space();
    let load = Load::start(&master, 0);
    load.wait_for_more(20_000);
    let mut replica = Server::new(replica).following(&[&master]).started();
    replica.wait_for_upstream(1, "follow");
    load.wait_for_more(1000);
    replica.kill();
    replica.start();
    let written = load.finish();
    assert_eq!(ids(&converged(&[&master, &replica])), written);
    replica.wait_for_upstream(1, "follow");
    let acknowledged = || master.link(2)["downstream"]["vclock"]["1"].as_u64();
    wait_until("an acknowledgement", || acknowledged() == Some(master.vclock()["1"]));
}

fn lycosa_joins_and_follows_tarantool_under_load(tarantool: Program) {
    join_under_load(tarantool, Program::Lycosa);
}

fn tarantool_joins_and_follows_lycosa_under_load(tarantool: Program) {
    join_under_load(Program::Lycosa, tarantool);
}

/// A Tarantool and a lycosa node that follow each other.
fn pair(tarantool: &Program, tarantool_founds: bool) -> (Server, Server) {
    let (theirs, ours) = (Server::new(tarantool.clone()), Server::lycosa());
    let (founder, joiner) = if tarantool_founds { (theirs, ours) } else { (ours, theirs) };
    let mut founder = founder.with_space();
    let mut joiner = joiner.following(&[&founder]).started();
    mesh([&mut founder, &mut joiner]);
    if tarantool_founds { (founder, joiner) } else { (joiner, founder) }
}

/// Checks that the two have the same schema and users, and the same tuples in each user space.
#[track_caller]
fn assert_same(a: &Server, b: &Server) {
    converged(&[a, b]);
    let (mut a, mut b) = (a.client(), b.client());
    let user_spaces =
        ids(&a.tuples(280)).into_iter().filter(|id| *id >= SPACE.into()).map(|id| id as u32);
    for space in user_spaces.chain([272, 280, 288, 304, 312, 320, 330]) {
        let mut all = [&mut a, &mut b].map(|client| {
            client.exchange(SELECT, client::select_body(space, 0, 2, json!([]))).unwrap()
        });
        assert!(
            all[0].raw_body == all[1].raw_body,
            "space {space}:\n{}\n{}",
            all[0].body.take(),
            all[1].body.take()
        );
    }
}

fn two_masters_exchange_rows_and_ddl_whichever_founded_the_set(tarantool: Program) {
    for tarantool_founds in [true, false] {
        let (theirs, ours) = pair(&tarantool, tarantool_founds);
        let loads = [Load::start(&theirs, 0), Load::start(&ours, 1)];
        loads.iter().for_each(|load| load.wait_for_more(2000));
        let written: Vec<_> = loads.into_iter().flat_map(Load::finish).collect();
        assert_eq!(ids(&converged(&[&theirs, &ours])), written);

        let mut client = ours.client();
        client.create_space(513, json!({}));
        client
            .insert(288, json!([513, 1, "name", "tree", {"unique": false}, [[1, "string"]]]))
            .unwrap();
        client.insert(513, json!([1, "ours"])).unwrap();
        assert_same(&theirs, &ours);

        let made = theirs.client().eval(
            "local s = box.schema.space.create('theirs', {format = {{'id', 'unsigned'}, {'n', 'integer'}}})
             s:create_index('pk') s:create_index('n', {parts = {'n'}, unique = false})
             for id = 1, 5 do s:insert{id, -id} end
             s:update(1, {{'+', 'n', 100}}) s.index.n:alter{unique = true} s:rename('renamed')
             box.space.s513:truncate() box.space.s513.index.name:drop()
             box.schema.space.create('gone'):create_index('pk') box.space.gone:drop()
             box.schema.user.create('bob', {password = 'pw'}) box.schema.user.grant('bob', 'read', 'space', 'renamed')
             return s.id",
        );
        assert_same(&theirs, &ours);
        let (space, mut bob) =
            (made.as_u64().unwrap() as u32, Client::connect(&ours.address).unwrap());
        bob.log_in("bob", "pw").unwrap();
        assert_eq!(ids(&bob.select(space, 1, 2, json!([])).unwrap()), [5, 4, 3, 2, 1]);

        client.upsert(330, json!([space, 1]), json!([["+", 1, 1]])).unwrap();
        for (system_space, key) in
            [(288, json!([513, 0])), (330, json!([513])), (280, json!([513]))]
        {
            client.delete(system_space, key).unwrap();
        }
        assert_same(&theirs, &ours);
        assert_eq!(
            theirs.client().eval("return {box.space.s513 == nil, box.space.renamed:len()}"),
            json!([true, 0])
        );
    }
}

fn each_recovers_the_others_directory_back_and_forth(tarantool: Program) {
    for programs in [[tarantool.clone(), Program::Lycosa], [Program::Lycosa, tarantool]] {
        let mut server = Server::new(programs[0].clone()).with("wal_max_size", 50_000).with_space();
        server.client().create_space(600, json!({"group_id": 1}));
        let uuid = server.info()["uuid"].clone();
        // Each program in turn leaves a clean stop, a kill, and a checkpoint before either.
        for round in 0..8 {
            let mut client = server.client();
            client.fill(round * 2000..round * 2000 + 1000);
            if round >= 4 {
                server.snapshot();
            }
            client.fill(round * 2000 + 1000..(round + 1) * 2000);
            client.update(SPACE, json!([round]), json!([["=", 1, "updated"]])).unwrap();
            client.insert(600, json!([round])).unwrap();
            client.create_space(700 + round as u32, json!({}));
            let before = (server.tuples(), client.tuples(600), client.tuples(288), server.vclock());
            if round % 4 < 2 {
                server.stop()
            } else {
                server.kill()
            }

            server.program = programs[(round as usize + 1) % 2].clone();
            server.start();
            let mut client = server.client();
            assert!(
                before
                    == (server.tuples(), client.tuples(600), client.tuples(288), server.vclock()),
                "round {round}"
            );
            assert_eq!(server.info()["uuid"], uuid);
        }
    }
}

fn random_request(random: &mut fastrand::Rng) -> (u32, Json) {
    let values = [
        json!(0),
        json!(7),
        json!(-3),
        json!(1.5),
        json!(0.1),
        json!("ab"),
        json!("spider"),
        json!(null),
        json!(u64::MAX),
    ];
    let value = |random: &mut fastrand::Rng| random.choice(&values).unwrap().clone();
    let operation =
        |random: &mut fastrand::Rng| match char::from(*random.choice(b"=!#+-&|^:").unwrap()) {
            ':' => json!([":", random.i32(-3..7), random.i32(-4..5), random.i32(-2..3), "XY"]),
            '#' => json!(["#", random.i32(-3..7), random.u32(1..3)]),
            symbol => json!([symbol, random.i32(-3..7), value(random)]),
        };
    let operations: Vec<_> = (0..random.usize(1..4)).map(|_| operation(random)).collect();
    let (id, base) = (random.u32(0..300), random.u32(0..2));
    let tuple: Vec<_> =
        [json!(id)].into_iter().chain((0..random.usize(0..5)).map(|_| value(random))).collect();
    match random.u32(0..10) {
        0 => (DELETE, json!({"16": SPACE, "32": [id]})),
        1 | 2 => (REPLACE, json!({"16": SPACE, "33": tuple})),
        3..7 => (UPDATE, json!({"16": SPACE, "32": [id], "21": base, "33": operations})),
        _ => (UPSERT, json!({"16": SPACE, "33": tuple, "21": base, "40": operations})),
    }
}

/// The log holds requests, and the releases differ in what some of them do.
fn random_requests_on_either_master_leave_both_with_the_same_bytes(tarantool: Program) {
    let (theirs, mut ours) = pair(&tarantool, true);
    let mut random = fastrand::Rng::with_seed(26);
    for round in 0..60 {
        let master = if round % 2 == 0 { &theirs } else { &ours };
        let outcomes = master.client().pipeline((0..500).map(|_| random_request(&mut random)));
        assert!(outcomes.iter().filter(|outcome| outcome.is_ok()).count() > 100);
        assert_same(&theirs, &ours);
    }
    ours.restart();
    assert_same(&theirs, &ours);
}

fn mixed_transactions_pass_through_lycosa_whole_and_without_their_local_rows(tarantool: Program) {
    let mut master = Server::new(tarantool.clone()).with_space();
    master.client().create_space(600, json!({"group_id": 1}));
    let mut replica = Server::new(tarantool).following(&[&master]).started();
    replica.stop();
    master.client().eval(
        "local shared, here = box.space.s512, box.space.s600
         box.atomic(function() here:insert{1} shared:insert{1} shared:insert{2} here:insert{2} end)
         box.atomic(function() shared:insert{3} here:insert{3} end)
         box.atomic(function() here:insert{4} here:insert{5} end)
         shared:insert{4}",
    );
    master.stop();
    master.program = Program::Lycosa;
    master.start();
    replica.start();
    assert_eq!(ids(&converged(&[&master, &replica])), [1, 2, 3, 4]);
    assert_eq!((master.client().tuples(600).len(), replica.client().tuples(600).len()), (5, 0));
    replica.wait_for_upstream(1, "follow");
}

fn net_box_reads_the_schema_and_the_data(tarantool: Program) {
    let (theirs, ours) = (Server::new(tarantool).started(), Server::lycosa().with_space());
    let seen = theirs.client().eval(&format!(
        "local c = require('net.box').connect('{}')
         local s = c.space.s512
         s:insert{{1, 'a'}} s:replace{{2, 'b'}} s:upsert({{2}}, {{{{'=', 2, 'c'}}}}) s:update(1, {{{{'!', 3, true}}}})
         c:call('box.cfg', {{{{replication = {{}}}}}})
         return {{s:select(), s.index.primary:max(), c:call('box.info').status}}",
        ours.uri()
    ));
    assert_eq!(seen, json!([[[1, "a", true], [2, "c"]], [2, "c"], "running"]));
}

fn lycosa_gets_its_own_lost_rows_back_from_tarantool(tarantool: Program) {
    let (mut a, b) = own_rows::pair_with_shared_rows(tarantool);
    a.kill();
    own_rows::lose_rows(&a);
    own_rows::assert_rows_return_before_a_write(&mut a, &b);
}

fn tarantool_gets_its_own_lost_rows_back_from_lycosa(tarantool: Program) {
    let (mut theirs, ours) = pair(&tarantool, true);
    theirs.snapshot();
    theirs.client().fill(1..=10);
    converged(&[&theirs, &ours]);
    theirs.kill();
    own_rows::lose_rows(&theirs);
    // Without this option Tarantool 3 does not ask for its own rows.
    theirs.set("replication_connect_quorum", 2);
    own_rows::assert_rows_return_before_a_write(&mut theirs, &ours);
}

fn a_gap_is_retried_in_both_directions(tarantool: Program) {
    for (master, replica) in [(tarantool.clone(), Program::Lycosa), (Program::Lycosa, tarantool)] {
        let (master, mut replica, (xlog, content)) = gaps::master_without_an_xlog(master, replica);
        replica.start();
        gaps::assert_retries_at_gap(&replica, 1, "Missing .xlog file between LSN");
        assert_eq!(replica.tuples().len(), 0);
        fs::write(xlog, content).unwrap();
        assert_eq!(converged(&[&master, &replica]).len(), 3);
    }
}

fn reconfiguring_keeps_a_working_link_to_tarantool(tarantool: Program) {
    let master = Server::new(tarantool).with_space();
    let mut replica = Server::lycosa().following(&[&master]).started();
    reconfiguration::change_the_list_around(&master, &mut replica);
    assert_eq!(master.logged("subscribed replica"), 1);
}

fn a_relay_reads_the_growing_xlog_of_tarantools_transactions(tarantool: Program) {
    let nodes = growing_xlog::ring_through(Server::new(tarantool).with_space(), "io_uring");
    let relays_ended = nodes[1].logged("a relay ended");
    nodes[0].client().eval(&format!(
        "for transaction = 0, {TRANSACTIONS} - 1 do
             box.begin()
             for row = 1, {ROWS_EACH} do
                 box.space.s512:insert{{transaction * {ROWS_EACH} + row, require('digest').urandom({ROW_BYTES})}}
             end
             box.commit()
         end"
    ));
    growing_xlog::assert_no_link_stopped(&nodes);
    assert_eq!(nodes[1].logged("a relay ended"), relays_ended);
}

fn a_synchronous_write_stops_the_link_instead_of_being_shown_unconfirmed(tarantool: Program) {
    let master = Server::new(tarantool).with("replication_synchro_quorum", 1).with_space();
    let replica = Server::lycosa().following(&[&master]).started();
    master.client().eval(
        "if box.ctl.promote then box.ctl.promote() end
         box.space.s512:insert{1}
         local s = box.schema.space.create('sure', {id = 600, is_sync = true})
         s:create_index('pk') s:insert{1}",
    );
    assert_has(
        replica.wait_for_upstream(1, "stopped")["message"].to_string(),
        "synchronous transactions",
    );
    assert_eq!((replica.tuples().len(), replica.client().tuples(600).len()), (1, 0));
}

/// Run with `--release` and `--nocapture`, it prints the times of `docs/performance.md`.
fn a_replica_of_a_million_rows_joins_follows_is_killed_and_ends_identical(tarantool: Program) {
    let master = Server::new(tarantool)
        .with("memtx_memory", 1 << 30)
        .with("replication_timeout", 1)
        .with_space();
    let mut lua = master.client();
    // Rows of about 93 bytes with scattered keys, each in a transaction of its own.
    lua.eval(
        "rawset(_G, 'write', function(first, last)
             for lane = 0, 99 do require('fiber').create(function()
                 for n = first + lane, last, 100 do
                     box.space.s512:insert{n * 2654435761 % 4294967296, n, string.format('%080d', n)}
                 end
             end) end
         end)",
    );
    let wait_for_master = |lua: &mut Client, rows: u64| {
        wait_until("the master's writes", || {
            lua.eval("require('fiber').sleep(0.02) return box.space.s512:len()").as_u64()
                >= Some(rows)
        });
    };
    let timed = |what: &str, step: &mut dyn FnMut()| {
        let started = Instant::now();
        step();
        println!("{what}: {:.2?}", started.elapsed());
    };
    lua.eval("write(1, 500000)");
    wait_for_master(&mut lua, 500_000);

    let mut replica = Server::lycosa()
        .with("wal_io", "io_uring")
        .with("replication_timeout", 1)
        .following(&[&master]);
    lua.eval("write(500001, 600000)");
    timed("join at 500,000 rows, with 100,000 more being written", &mut || replica.start());
    wait_for_master(&mut lua, 600_000);
    timed("follow while the master takes 200,000 rows", &mut || {
        lua.eval("write(600001, 800000)");
        wait_for_master(&mut lua, 800_000);
        wait_until("the replica", || replica.vclock() == master.vclock());
    });
    lua.eval("write(800001, 1000000)");
    wait_for_master(&mut lua, 820_000);
    replica.kill();
    wait_for_master(&mut lua, 1_000_000);
    timed("recovery after kill -9", &mut || replica.start());
    let behind = master.vclock()["1"] - replica.vclock()["1"];
    timed(&format!("catch-up of {behind} rows"), &mut || {
        wait_until("the replica", || replica.vclock() == master.vclock())
    });

    let (mut clients, mut after, mut rows) = ([master.client(), replica.client()], json!([]), 0);
    loop {
        let page = json!({"16": SPACE, "18": 50_000, "20": 6, "32": after});
        let [theirs, ours] =
            clients.each_mut().map(|client| client.exchange(SELECT, page.clone()).unwrap());
        assert!(theirs.raw_body == ours.raw_body, "the rows after {after} differ");
        let tuples = ours.body["48"].as_array().unwrap();
        let Some(last) = tuples.last() else { break };
        (after, rows) = (json!([last[0]]), rows + tuples.len());
    }
    assert_eq!((rows, &replica.info()["wal"]["io"]), (1_000_000, &json!("io_uring")));
}

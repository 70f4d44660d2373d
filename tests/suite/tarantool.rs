//! lycosa beside a real Tarantool: Debian's 2.6 in CI, and the 3.x that `TARANTOOL_BIN` names.

use std::fs;

use crate::bench::every_operation_is_counted_and_the_lag_is_reported;
use crate::collations::every_built_in_collation_has_the_same_equals_and_the_same_order;
use crate::convergence::{
    followers_end_with_the_same_rows_whenever_they_join_and_whomever_they_follow,
    tarantool_recovers_the_same_rows_from_a_master_whose_writes_have_crossed,
};
use crate::diff::diff_lists_the_keys_that_differ_and_never_a_write_in_flight;
use crate::divergence::{
    a_fork_is_found_in_a_tarantool_that_has_spliced_both_sides,
    a_forked_master_refuses_a_replica_that_it_does_not_follow,
    comparing_rows_with_tarantool_raises_no_false_alarm,
    lycosa_finds_that_it_has_forked_from_tarantool, lycosa_finds_that_tarantool_has_forked,
};
use crate::drift::{
    a_fork_with_tarantool_whose_last_rows_are_alike_is_found,
    a_hole_that_a_tarantool_has_inherited_is_found,
    a_tarantool_that_has_both_sides_of_a_fork_is_found_after_a_restart,
    a_write_that_crosses_a_tarantool_masters_is_checked_when_the_link_returns,
    two_masters_under_load_agree_and_a_row_that_differs_is_found,
};
use crate::examples::two_services_follow_one_master_and_a_restart_in_mid_stream_misses_no_change;
use crate::expiry::{
    a_follower_loses_only_the_rows_that_its_master_deletes,
    a_replica_that_is_left_writable_does_not_start_to_write,
};
use crate::growing_xlog::{ROW_BYTES, ROWS_EACH, TRANSACTIONS};
use crate::health::a_clock_that_is_ahead_keeps_no_node_an_orphan;
use crate::library::client::{
    a_lua_function_runs_once_and_what_it_pushes_is_not_its_result,
    the_client_pipelines_the_same_reads_and_writes_as_an_embedded_node,
    the_clients_stream_keeps_a_copy_through_a_restart_of_its_server,
};
use crate::library::schema::a_declared_schema_works_and_declaring_it_again_writes_nothing;
use crate::links::{
    a_lost_connection_to_a_live_tarantool_is_made_anew, a_new_link_replaces_a_dead_duplicate,
    unequal_timeouts_cause_no_endless_reconnects_with_tarantool,
};
use crate::masters::{
    a_copy_of_a_masters_directory_takes_no_writes_and_the_status_sees_twins,
    a_removed_member_that_has_not_heard_of_it_gets_no_row_in_and_shares_no_id,
    a_tarantool_that_returns_writable_after_a_switchover_is_a_problem,
};
use crate::membership::{
    a_member_that_was_removed_while_it_was_away_turns_read_only_and_can_join_again,
    nodes_that_start_far_apart_form_one_replica_set,
};
use crate::old_rows::{
    every_replica_gives_the_same_old_and_new_rows_after_a_crash,
    tarantool_opens_and_serves_a_log_with_old_rows_and_a_stream_ends_at_its_rows,
};
use crate::rejoin::{
    a_hole_that_force_recovery_left_is_filled_from_a_peer_on_each_node_that_it_has_reached,
    a_replica_behind_the_wal_joins_again_while_it_runs_and_destroys_nothing,
};
use crate::releases::{
    a_float_and_the_decimal_that_it_rounds_to_are_one_key, the_call_of_1_6_gives_tuples,
};
use crate::repair::{
    a_read_only_replica_is_repaired_from_its_master,
    a_repair_in_either_direction_ends_a_divergence,
    either_master_is_repaired_under_load_and_the_old_rows_are_journalled,
};
use crate::support::client::{DELETE, REPLACE, SELECT, UPDATE, UPSERT};
use crate::support::load::Load;
use crate::support::server::{Program, uris};
use crate::support::*;
use crate::synchronous::lycosa_makes_tarantools_quorum_and_shows_only_what_it_confirms;
use crate::tail::tail_prints_the_content_and_each_change_once_and_says_when_its_position_is_gone;
use crate::wal::a_default_master_that_is_killed_keeps_a_million_rows_and_tarantool_opens_them;
use crate::{anonymous, fixtures, gaps, growing_xlog, own_rows, reconfiguration};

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
    no_random_request_stops_a_tarantool_follower,
    every_built_in_collation_has_the_same_equals_and_the_same_order,
    a_float_and_the_decimal_that_it_rounds_to_are_one_key,
    the_call_of_1_6_gives_tuples,
    a_follower_loses_only_the_rows_that_its_master_deletes,
    a_replica_that_is_left_writable_does_not_start_to_write,
    every_replica_gives_the_same_old_and_new_rows_after_a_crash,
    tarantool_opens_and_serves_a_log_with_old_rows_and_a_stream_ends_at_its_rows,
    a_clock_that_is_ahead_keeps_no_node_an_orphan,
    a_copy_of_a_masters_directory_takes_no_writes_and_the_status_sees_twins,
    a_removed_member_that_has_not_heard_of_it_gets_no_row_in_and_shares_no_id,
    a_tarantool_that_returns_writable_after_a_switchover_is_a_problem,
    a_default_master_that_is_killed_keeps_a_million_rows_and_tarantool_opens_them,
    every_operation_is_counted_and_the_lag_is_reported,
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
    lycosa_waits_for_tarantools_backlog_of_its_lost_rows,
    a_fresh_mesh_forms_whichever_kind_has_the_lowest_uuid,
    every_kind_of_index_and_engine_replicates_and_survives_a_restart,
    sequences_and_transactions_cross_in_both_directions,
    locale_collations_sort_as_in_tarantool,
    updates_that_depend_on_each_other_reach_tarantool_as_their_result,
    an_sql_default_is_not_taken_for_a_value,
    lycosa_makes_tarantools_quorum_and_shows_only_what_it_confirms,
    a_replica_of_a_million_rows_joins_follows_is_killed_and_ends_identical,
    lycosa_follows_tarantool_without_an_id_and_later_registers,
    tarantool_follows_lycosa_without_an_id_and_later_registers,
    a_declared_schema_works_and_declaring_it_again_writes_nothing,
    the_client_pipelines_the_same_reads_and_writes_as_an_embedded_node,
    the_clients_stream_keeps_a_copy_through_a_restart_of_its_server,
    tail_prints_the_content_and_each_change_once_and_says_when_its_position_is_gone,
    two_services_follow_one_master_and_a_restart_in_mid_stream_misses_no_change,
    a_lua_function_runs_once_and_what_it_pushes_is_not_its_result,
    diff_lists_the_keys_that_differ_and_never_a_write_in_flight,
    a_forked_master_refuses_a_replica_that_it_does_not_follow,
    comparing_rows_with_tarantool_raises_no_false_alarm,
    lycosa_finds_that_it_has_forked_from_tarantool,
    lycosa_finds_that_tarantool_has_forked,
    a_lost_connection_to_a_live_tarantool_is_made_anew,
    a_new_link_replaces_a_dead_duplicate,
    unequal_timeouts_cause_no_endless_reconnects_with_tarantool,
    a_member_that_was_removed_while_it_was_away_turns_read_only_and_can_join_again,
    nodes_that_start_far_apart_form_one_replica_set,
    a_replica_behind_the_wal_joins_again_while_it_runs_and_destroys_nothing,
    a_fork_is_found_in_a_tarantool_that_has_spliced_both_sides,
    a_hole_that_force_recovery_left_is_filled_from_a_peer_on_each_node_that_it_has_reached,
    followers_end_with_the_same_rows_whenever_they_join_and_whomever_they_follow,
    tarantool_recovers_the_same_rows_from_a_master_whose_writes_have_crossed,
    a_write_that_crosses_a_tarantool_masters_is_checked_when_the_link_returns,
    two_masters_under_load_agree_and_a_row_that_differs_is_found,
    a_fork_with_tarantool_whose_last_rows_are_alike_is_found,
    a_tarantool_that_has_both_sides_of_a_fork_is_found_after_a_restart,
    a_hole_that_a_tarantool_has_inherited_is_found,
    either_master_is_repaired_under_load_and_the_old_rows_are_journalled,
    a_read_only_replica_is_repaired_from_its_master,
    a_repair_in_either_direction_ends_a_divergence,
);

fn lycosa_follows_tarantool_without_an_id_and_later_registers(tarantool: Program) {
    anonymous::follows_without_an_id_and_later_registers(tarantool, Program::Lycosa);
}

fn tarantool_follows_lycosa_without_an_id_and_later_registers(tarantool: Program) {
    anonymous::follows_without_an_id_and_later_registers(Program::Lycosa, tarantool);
}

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
            server.wait_until_writable();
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

fn updates_that_depend_on_each_other_reach_tarantool_as_their_result(tarantool: Program) {
    let (theirs, ours) = pair(&tarantool, true);
    let mut client = ours.client();
    let programs = [
        json!([["=", "[2][1]", 7], ["=", "[2][1]", 8]]),
        json!([["#", "[2][3]", 1], ["#", "[2][3]", 1]]),
        json!([["=", "[3].b", 1], ["#", "[3].b", 1]]),
        json!([["!", "[2][1]", 0], ["+", "[2][2]", 5], ["!", 1, "first"]]),
    ];
    for (id, operations) in programs.into_iter().enumerate() {
        client.insert(SPACE, json!([id, [1, 2, 3], {"a": 1}])).unwrap();
        client.update(SPACE, json!([id]), operations).unwrap();
    }
    assert_same(&theirs, &ours);
}

/// Tarantool 2 keeps the text of an SQL expression where Tarantool 3 keeps a default value.
fn an_sql_default_is_not_taken_for_a_value(tarantool: Program) {
    let (theirs, ours) = pair(&tarantool, true);
    let table = theirs.client().eval(
        "box.space._schema:update('max_id', {{'=', 2, 600}})
         assert(box.execute('CREATE TABLE T (ID INT PRIMARY KEY, N INT DEFAULT 5)'))
         assert(box.execute('INSERT INTO T (ID) VALUES (1)'))
         box.space.T:insert{2, box.NULL}
         return box.space.T.id",
    );
    assert_same(&theirs, &ours);
    assert_eq!(ours.client().tuples(table.as_u64().unwrap() as u32)[0], json!([1, 5]));
}

fn mixed_transactions_pass_through_lycosa_whole_and_without_their_local_rows(tarantool: Program) {
    let mut master = Server::new(tarantool.clone()).with_space();
    master.client().create_space(600, json!({"group_id": 1}));
    let mut replica = Server::new(tarantool).following(&[&master]).started();
    replica.wait_until_running();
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
        "local c = require('net.box').connect('{0}')
         local s = c.space.s512
         s:insert{{1, 'a'}} s:replace{{2, 'b'}} s:upsert({{2}}, {{{{'=', 2, 'c'}}}}) s:update(1, {{{{'!', 3, true}}}})
         c:call('box.cfg', {{{{replication = {{}}}}}})
         local page = s:select({{}}, {{limit = 1}})
         if c.new_stream then
             local stream = c:new_stream()
             stream:begin() stream.space.s512:delete(1) stream:rollback()
             local _, position = s:select({{}}, {{limit = 1, fetch_pos = true}})
             assert(s:select({{}}, {{after = position}})[1][1] == 2)
             assert(c:watch_once('box.status').status == 'running')
             assert(require('net.box').connect('{0}', {{fetch_schema = false}}).space.s512:get(2)[2] == 'c')
         end
         return {{s:select(), s.index.primary:max(), s.index.primary:count(), #page, c:call('box.info').status}}",
        ours.uri()
    ));
    assert_eq!(seen, json!([[[1, "a", true], [2, "c"]], [2, "c"], 2, 1, "running"]));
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

fn lycosa_waits_for_tarantools_backlog_of_its_lost_rows(tarantool: Program) {
    own_rows::assert_a_backlog_is_waited_for(tarantool);
}

fn a_fresh_mesh_forms_whichever_kind_has_the_lowest_uuid(tarantool: Program) {
    for digits in [[1, 2, 3], [3, 2, 1]] {
        let mut nodes = [Server::new(tarantool.clone()), Server::lycosa(), Server::lycosa()];
        let list = uris(&nodes.each_ref());
        for (node, digit) in nodes.iter_mut().zip(digits) {
            node.set("instance_uuid", format!("aaaaaaaa-0000-4000-8000-00000000000{digit}"));
            node.set("replication", list.clone());
            node.spawn();
        }
        nodes.iter_mut().for_each(Server::wait_until_loaded);
        nodes.iter().for_each(Server::wait_until_running);
        nodes[1].client().create_space(SPACE, json!({}));
        nodes[1].client().fill([1]);
        assert_eq!(converged(&nodes.each_ref()).len(), 1);
    }
}

fn every_kind_of_index_and_engine_replicates_and_survives_a_restart(tarantool: Program) {
    let master = Server::new(tarantool).with_space();
    let make = |suffix: &str, id: u32| {
        master.client().eval(&format!(
            "box.schema.func.create('first{suffix}', {{body = 'function(t) return {{t[2]:sub(1, 1)}} end', is_deterministic = true, is_sandboxed = true}})
             local s = box.schema.space.create('kinds{suffix}', {{id = {id}}})
             s:create_index('pk', {{type = 'hash'}})
             s:create_index('ci', {{parts = {{{{2, 'string', collation = 'unicode_ci'}}}}}})
             s:create_index('func', {{func = 'first{suffix}', parts = {{{{1, 'string'}}}}, unique = false}})
             s:create_index('point', {{type = 'rtree', parts = {{3, 'array'}}, unique = false}})
             s:create_index('bits', {{type = 'bitset', parts = {{1, 'unsigned'}}, unique = false}})
             s:create_index('tags', {{parts = {{{{4, 'number', path = 'tags[*]'}}}}, unique = false}})
             s:insert{{1, 'Wolf', {{1, 2}}, {{tags = {{require('decimal').new('1.5'), 2}}}}}}
             s.index.ci:update('WOLF', {{{{'+', '[4].tags[1]', 0.25}}}})
             local v = box.schema.space.create('vinyl{suffix}', {{id = {id} + 1, engine = 'vinyl', format = {{{{'id', 'unsigned'}}, {{'n', 'unsigned'}}}}}})
             v:create_index('pk') v:create_index('n', {{parts = {{'n'}}, unique = false}})
             for id = 1, 3 do v:replace{{id, id}} end
             box.snapshot()
             v:replace{{1, 10}} v:delete(2) v:upsert({{3, 0}}, {{{{'+', 2, 5}}}})"
        ));
    };
    make("_joined", 600);
    let mut replica = Server::lycosa().following(&[&master]).started();
    make("_followed", 700);
    assert_same(&master, &replica);
    replica.restart();
    assert_same(&master, &replica);
    replica.snapshot();
    replica.restart();
    assert_same(&master, &replica);
    for (index, key) in [("func", json!("W")), ("point", json!([1, 2])), ("bits", json!(1))] {
        let count = format!("box.space.kinds_followed.index.{index}:count");
        assert_eq!(replica.client().call(&count, json!([key])), Ok(json!(1)));
    }
    assert_eq!(
        replica.client().call("box.space.kinds_joined.index.tags:count", json!([1.75])),
        Ok(json!(1))
    );
}

fn sequences_and_transactions_cross_in_both_directions(tarantool: Program) {
    let (theirs, mut ours) = pair(&tarantool, true);
    let third = Server::lycosa().with("read_only", true).following(&[&ours]).started();
    let (mut lua, mut client) = (theirs.client(), ours.client());
    let space = lua.eval("local s = box.schema.space.create('auto', {id = 700}) s:create_index('pk', {sequence = true}) s:insert{box.NULL} return s.id");
    let space = space.as_u64().unwrap() as u32;
    assert_same(&theirs, &ours);
    client.create_space(600, json!({"group_id": 1}));

    client.stream = 1;
    client.request(client::BEGIN, json!({})).unwrap();
    for (space, tuple) in
        [(600, json!([1])), (space, json!([null])), (space, json!([null])), (600, json!([2]))]
    {
        client.insert(space, tuple).unwrap();
    }
    client.request(client::COMMIT, json!({})).unwrap();
    converged(&[&theirs, &ours, &third]);
    assert_eq!(
        lua.eval("return {box.space.auto:insert{box.NULL}[1], box.space.s600:len()}"),
        json!([4, 0])
    );

    converged(&[&theirs, &ours, &third]);
    assert_eq!(ids(&third.client().tuples(space)), [1, 2, 3, 4]);
    ours.stop();
    ours.program = tarantool;
    ours.set("replication", json!([]));
    ours.start();
    wait_until("it to be writable", || ours.info()["ro"] == false);
    assert_eq!(
        ours.client().eval("return {box.space.auto:insert{box.NULL}[1], box.space.s600:len()}"),
        json!([5, 2])
    );
}

fn locale_collations_sort_as_in_tarantool(tarantool: Program) {
    let master = Server::new(tarantool).with_space();
    let mut lua = master.client();
    let words = "a A á ä å aa ab æ b c ch č d e é ё е и й i ı I İ ll ñ n o ö ø oe ß ss š ü ue v w y z ž 10 9 _a -a 中 あ ア";
    (0..)
        .zip(words.split(' '))
        .for_each(|(id, word)| _ = lua.insert(SPACE, json!([id, word])).unwrap());
    let locales = [
        "cs_s1",
        "da_s3",
        "de__phonebook_s1",
        "es_s2",
        "es__traditional_s1",
        "fi_s3",
        "be_s1",
        "sv_s1",
        "tr_s3",
        "uk_s3",
    ];
    for locale in locales {
        lua.eval(&format!("box.space.s512:create_index('{locale}', {{parts = {{{{2, 'string', collation = 'unicode_{locale}'}}}}, unique = false}})"));
    }
    let replica = Server::lycosa().following(&[&master]).started();
    for (index, locale) in (1..).zip(locales) {
        let [theirs, ours] = [&master, &replica]
            .map(|server| ids(&server.client().select(SPACE, index, 2, json!([])).unwrap()));
        assert_eq!(ours, theirs, "{locale}");
    }
}

#[test]
#[ignore = "needs a Tarantool 3 binary in TARANTOOL_BIN, Python with msgpack, and ../shared"]
fn seeded_random_requests_get_the_replies_of_tarantool_3() {
    let tarantool = Program::Tarantool(std::env::var_os("TARANTOOL_BIN").expect("TARANTOOL_BIN"));
    let [theirs, ours] =
        [tarantool, Program::Lycosa].map(|it| Server::new(it).with("wal_mode", "none").started());
    let folder = tempfile::tempdir().unwrap();
    for seed in 1..=10 {
        let file = [folder.path().join(format!("{seed}.jsonl"))];
        fs::write(&file[0], run_python("random_requests.py", &[&seed.to_string(), "60"])).unwrap();
        for (mode, server) in [("record", &theirs), ("check", &ours)] {
            let (has_passed, output) = fixtures::run_cases(mode, server, &file);
            assert!(has_passed, "{output}");
        }
    }
}

fn no_random_request_stops_a_tarantool_follower(tarantool: Program) {
    let (master, folder) = (Server::lycosa().with_space(), tempfile::tempdir().unwrap());
    let follower = Server::new(tarantool).following(&[&master]).started();
    follower.wait_for_upstream(1, "follow");
    let file = [folder.path().join("requests.jsonl")];
    fs::write(&file[0], run_python("random_requests.py", &["1", "60", "reckless"])).unwrap();
    assert!(fixtures::run_cases("record", &master, &file).0);
    assert!(master.vclock()["1"] > 1000);
    master.client().fill([1]);
    assert_eq!(converged(&[&master, &follower]).len(), 1);
}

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
    lua.eval("write(1, 500000)");
    wait_for_master(&mut lua, 500_000);

    let mut replica = Server::lycosa()
        .with("wal_io", "io_uring")
        .with("replication_timeout", 1)
        .following(&[&master]);
    lua.eval("write(500001, 600000)");
    replica.start();
    wait_for_master(&mut lua, 600_000);
    lua.eval("write(600001, 800000)");
    wait_for_master(&mut lua, 800_000);
    wait_until("the replica", || replica.vclock() == master.vclock());
    lua.eval("write(800001, 1000000)");
    wait_for_master(&mut lua, 820_000);
    replica.kill();
    wait_for_master(&mut lua, 1_000_000);
    replica.start();
    wait_until("the replica", || replica.vclock() == master.vclock());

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

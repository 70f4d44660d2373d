//! Sockets and reads on threads of their own, whatever the machine's default is.

use std::fs::File;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;

use rustix::fs::{CWD, Mode, mkfifoat};

use crate::operations::succeed;
use crate::rights::{create_user, log_in};
use crate::support::client::{CALL, DELETE, REPLACE, SELECT, select_body};
use crate::support::*;

fn with_threads(count: u32, app: &str) -> Server {
    Server::lycosa().with("io_threads", count).with_app(app).with_space()
}

#[test]
fn reads_are_answered_and_counted_while_a_script_blocks_the_store() {
    let server = with_threads(2, "");
    let (mut blocker, mut reader, fifo) =
        (server.client(), server.client(), server.data_dir().join("fifo"));
    mkfifoat(CWD, &fifo, Mode::RWXU).unwrap();
    blocker.fill([1]);
    let selects = || server.info()["stat"]["requests"]["select"].as_u64().unwrap();
    let before = selects();
    reader.tuples(SPACE);
    blocker.begin_eval(&format!("return io.open({fifo:?}):read('*a')"));
    // This returns once the script has the other end, and the script once this is closed.
    let end = File::create(&fifo).unwrap();
    for _ in 0..10 {
        assert_eq!(ids(&reader.tuples(SPACE)), [1]);
    }
    drop(end);
    blocker.receive().unwrap();
    assert_eq!(selects() - before, 11);
}

#[test]
fn every_read_has_whole_transactions_and_all_that_anybody_was_answered_for() {
    const ROWS: u64 = 3000;
    let app = "function shift(from, to, round)
        box.atomic(function()
            box.space.s512:update(from, {{'-', 2, 1}})
            box.space.s512:update(to, {{'+', 2, 1}})
            box.space.s512:replace{0, 0, round}
        end)
    end";
    let server = with_threads(3, app);
    let fill = (0..ROWS).map(|id| (REPLACE, json!({"16": SPACE, "33": [id, 0, 0]})));
    assert!(server.client().pipeline(fill).iter().all(Result::is_ok));
    let (answered, reads, is_over) = (AtomicU64::new(0), AtomicU64::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let readers = [(); 2].map(|()| {
            let (mut client, answered, reads, is_over) =
                (server.client(), &answered, &reads, &is_over);
            scope.spawn(move || {
                while !is_over.load(Ordering::SeqCst) {
                    let (least, rows) = (answered.load(Ordering::SeqCst), client.tuples(SPACE));
                    let sum: i64 = rows.iter().map(|row| row[1].as_i64().unwrap()).sum();
                    assert_eq!((rows.len() as u64, sum), (ROWS, 0));
                    assert!(rows[0][2].as_u64().unwrap() >= least);
                    reads.fetch_add(1, Ordering::SeqCst);
                }
            })
        });
        let (mut writer, mut random, mut round) = (server.client(), fastrand::Rng::with_seed(1), 0);
        while (round < 300 || reads.load(Ordering::SeqCst) < 50)
            && !readers.iter().any(|it| it.is_finished())
        {
            round += 1;
            let mut shift = |_| {
                let arguments = [random.u64(1..ROWS), random.u64(1..ROWS), round];
                (CALL, json!({"34": "shift", "33": arguments}))
            };
            assert!(writer.pipeline((0..8).map(&mut shift)).iter().all(Result::is_ok));
            answered.store(round, Ordering::SeqCst);
            if round == 100 {
                server.snapshot();
            }
        }
        is_over.store(true, Ordering::SeqCst);
    });
}

#[test]
fn any_pipeline_gets_the_replies_that_it_would_without_them() {
    let schema = "box.space.s512:create_index('bits', {type = 'bitset', parts = {2, 'unsigned'}})";
    let by_names = |index| json!({"94": "s512", "95": index, "18": 9, "20": 2, "32": []});
    let replies = [0, 2].map(|count| {
        let server = with_threads(count, "");
        let (mut client, mut random) = (server.client(), fastrand::Rng::with_seed(1));
        client.eval(schema);
        let mut request = |_| match (random.u8(..16), random.u8(..5)) {
            (0, key) => (REPLACE, json!({"16": SPACE, "33": [key, random.u8(..4)]})),
            (1, key) => (DELETE, json!({"16": SPACE, "32": [key]})),
            (2, key) => (SELECT, select_body(SPACE, 1, 0, json!([key]))),
            (3, key) => (SELECT, by_names(["primary", "bits", "none"][usize::from(key % 3)])),
            (4, _) => (SELECT, select_body(281, 0, 0, json!([SPACE]))),
            (5, _) => (SELECT, select_body(SPACE, 0, 0, json!(["text"]))),
            (_, key) => (SELECT, select_body(SPACE, 0, random.u32(..7), json!([key]))),
        };
        let pipelines = (0..300).map(|round| client.pipeline((0..=round % 6).map(&mut request)));
        pipelines.collect::<Vec<_>>()
    });
    assert!(
        replies[0]
            .iter()
            .flatten()
            .filter(|it| it.as_ref().is_ok_and(|it| *it != json!([])))
            .count()
            > 300
    );
    assert_eq!(replies[0], replies[1]);
}

#[test]
fn a_reader_loses_a_right_and_a_space_the_moment_that_they_go() {
    let server = with_threads(2, "");
    create_user(&server, "reader", &[]);
    server.client().eval("box.schema.user.grant('reader', 'read', 'space', 's512')");
    let (mut admin, mut reader) = (server.client(), log_in(&server, "reader"));
    admin.fill([1]);
    (0..3).for_each(|_| assert_eq!(ids(&reader.tuples(SPACE)), [1]));
    admin.eval("box.schema.user.revoke('reader', 'read', 'space', 's512')");
    assert_has(reader.select(SPACE, 0, 0, json!([1])).unwrap_err().1, "is denied");
    succeed(&["grant", &server.uri(), "reader", "--role", "super"]);
    admin.eval("box.space.s512:truncate()");
    assert_eq!(reader.tuples(SPACE).len(), 0);
    admin.eval("box.space.s512:drop()");
    assert_has(reader.select(SPACE, 0, 0, json!([1])).unwrap_err().1, "does not exist");
}

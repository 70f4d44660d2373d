//! Serving clients.

use crate::support::client::*;
use crate::support::server::{PASSWORD, unused_address};
use crate::support::*;

#[test]
fn a_client_is_greeted_identifies_logs_in_and_pings_over_tcp_and_a_unix_socket() {
    let server = Server::lycosa();
    let addresses =
        [server.address.clone(), format!("unix/:{}/../node.sock", server.data_dir().display())];
    let mut server = server.with("listen", addresses.to_vec()).started();
    // A socket file that a killed node left behind is no obstacle.
    server.kill();
    server.start();
    for address in addresses {
        let mut client = Client::connect(&address).unwrap();
        assert!(client.greeting.starts_with(&format!(
            "Tarantool 3.3.0 (Binary) {}",
            server.info()["uuid"].as_str().unwrap()
        )));
        assert_eq!(
            client.exchange(ID, json!({"84": 6, "85": [2]})).unwrap().body["91"],
            "chap-sha1"
        );
        let refusal = Err((47, "User not found or supplied credentials are invalid".to_owned()));
        assert_eq!(
            [client.log_in("admin", "wrong"), client.log_in("nobody", PASSWORD)],
            [refusal.clone(), refusal]
        );
        client.log_in("admin", PASSWORD).unwrap();
        assert_eq!(client.exchange(PING, json!({})).unwrap().raw_body, [0x80]);
        assert_eq!(client.call("box.info", json!([])).unwrap()["status"], "running");
    }
}

#[test]
fn pipelined_requests_take_effect_in_their_order() {
    let server = Server::lycosa().with_space();
    let read = || (SELECT, select_body(SPACE, 0, 0, json!([1])));
    let outcomes = server.client().pipeline([
        read(),
        (INSERT, json!({"16": SPACE, "33": [1, 10]})),
        read(),
        (INSERT, json!({"16": SPACE, "33": [1, 11]})),
        (UPDATE, json!({"16": SPACE, "32": [1], "33": [["+", 1, 5], ["!", -1, "new"]]})),
        (UPSERT, json!({"16": SPACE, "33": [1, 0], "40": [["-", 1, 1], ["+", 2, 1]]})),
        read(),
        (REPLACE, json!({"16": SPACE, "33": [1]})),
        (DELETE, json!({"16": SPACE, "32": [1]})),
        read(),
    ]);
    let outcomes: Vec<_> = outcomes
        .into_iter()
        .map(|outcome| outcome.unwrap_or_else(|(code, _)| json!(code)))
        .collect();
    let expected = json!([
        [],
        [[1, 10]],
        [[1, 10]],
        3,
        [[1, 15, "new"]],
        [],
        [[1, 14, "new"]],
        [[1]],
        [[1]],
        []
    ]);
    assert_eq!(json!(outcomes), expected);
}

#[test]
fn every_common_update_operator_gives_its_result_and_is_replayed_to_the_same() {
    let mut server = Server::lycosa().with_space();
    let mut client = server.client();
    let cases = [
        (json!([["=", 1, "x"]]), json!(["x", "spider"])),
        (json!([["+", 1, 3]]), json!([15, "spider"])),
        (json!([["-", 1, 13]]), json!([-1, "spider"])),
        (json!([["+", 1, 0.5]]), json!([12.5, "spider"])),
        (json!([["&", 1, 6]]), json!([4, "spider"])),
        (json!([["|", 1, 1]]), json!([13, "spider"])),
        (json!([["^", 1, 5]]), json!([9, "spider"])),
        (json!([["!", 1, true]]), json!([true, 12, "spider"])),
        (json!([["#", -2, 1]]), json!(["spider"])),
        (json!([[":", 2, 1, 2, "HO"]]), json!([12, "sHOder"])),
        (json!([["=", 4, 1]]), json!([12, "spider", null, 1])),
    ];
    for (id, (operations, expected)) in cases.into_iter().enumerate() {
        client.insert(SPACE, json!([id, 12, "spider"])).unwrap();
        let updated = client.update(SPACE, json!([id]), operations.clone()).unwrap();
        assert_eq!(json!(updated[0].as_array().unwrap()[1..]), expected, "{operations}");
    }
    assert_eq!(client.update(SPACE, json!([0]), json!([["=", 0, 99]])).unwrap_err().0, 94);
    assert_eq!(client.update(SPACE, json!([1]), json!([["+", 1, u64::MAX]])).unwrap_err().0, 95);
    let before = server.tuples();
    server.restart();
    assert_eq!(server.tuples(), before);
}

#[test]
fn a_tree_index_is_built_over_existing_tuples_and_serves_every_iterator() {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    for (id, name) in [(1, "c"), (2, "b"), (3, "a"), (4, "b")] {
        client.insert(SPACE, json!([id, name])).unwrap();
    }
    let index = |is_unique| json!([SPACE, 1, "name", "tree", {"unique": is_unique}, [{"field": 1, "type": "string"}]]);
    assert_eq!(client.insert(288, index(true)).unwrap_err().0, 3);
    client.insert(288, index(false)).unwrap();
    let by_iterator: [&[u64]; 7] =
        [&[2, 4], &[4, 2], &[2, 4, 1], &[3], &[4, 2, 3], &[2, 4, 1], &[1]];
    for (iterator, expected) in (0..).zip(by_iterator) {
        assert_eq!(
            ids(&client.select(SPACE, 1, iterator, json!(["b"])).unwrap()),
            expected,
            "iterator {iterator}"
        );
    }
    let page = client.request(SELECT, json!({"16": SPACE, "17": 1, "18": 2, "19": 1, "32": []}));
    assert_eq!(page, Ok(json!([[2, "b"], [4, "b"]])));
    assert_eq!(client.insert(SPACE, json!([5, 5])).unwrap_err().0, 23);
}

#[test]
fn the_schema_views_show_new_spaces_and_the_schema_version_moves() {
    let server = Server::lycosa().started();
    let mut client = server.client();
    let version = |client: &mut Client| {
        client.exchange(PING, json!({})).unwrap().header["5"].as_u64().unwrap()
    };
    let before = version(&mut client);
    client.create_space(700, json!({}));
    assert!(version(&mut client) > before);
    assert_eq!(ids(&client.select(281, 2, 0, json!(["s700"])).unwrap()), [700]);
    assert_eq!(client.select(289, 0, 0, json!([700])).unwrap()[0][2], "primary");
    assert_eq!(client.select(272, 0, 0, json!(["max_id"])), Ok(vec![json!(["max_id", 700])]));
    assert_eq!(client.insert(281, json!([701])).unwrap_err().0, 113);

    let mut stale = Vec::new();
    encode(&json!({"0": PING, "5": before}), &mut stale);
    client.queue_payload(&stale);
    assert_eq!(client.receive().unwrap().outcome().unwrap_err().0, 109);
}

#[test]
fn guest_has_no_rights_until_it_is_granted_some() {
    let server = Server::lycosa().with_space();
    let mut guest = Client::connect(&server.address).unwrap();
    let refusal = guest.select(SPACE, 0, 2, json!([])).unwrap_err();
    assert_eq!(refusal, (42, "Read access to space 's512' is denied for user 'guest'".to_owned()));
    for outcome in [
        guest.insert(SPACE, json!([1])),
        guest.insert(330, json!([SPACE, 1])),
        guest.delete(276, json!([1])),
        guest.insert(312, json!([1, 0, "role", 31, 4])),
        guest.call("box.info", json!([])),
        guest.call("box.cfg", json!([{"read_only": true}])),
        guest.call("box.snapshot", json!([])),
        guest.request(65, json!({"36": "aaaaaaaa-0000-4000-8000-000000000002"})),
    ] {
        assert_eq!(outcome.unwrap_err().0, 42);
    }
    assert_eq!(
        ids(&guest.tuples(305)),
        [0, 2],
        "it sees the role public, but no other user's password hash"
    );
    assert!(!ids(&guest.tuples(281)).contains(&SPACE.into()));

    server.client().insert(312, json!([1, 0, "space", SPACE, 3])).unwrap();
    guest.fill([1]);
    assert!(ids(&guest.tuples(281)).contains(&SPACE.into()));
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    for (outcome, what) in [
        (client.try_eval("return box.execute('SELECT 1')"), "SQL"),
        (client.request(11, json!({"64": "SELECT 1"})), "SQL"),
        (client.insert(280, json!([600, 1, "v", "vinyl", 0, {}, []])), "vinyl"),
    ] {
        let (code, message) = outcome.unwrap_err();
        assert_eq!(code, 5);
        assert_has(message, what);
    }
    assert_eq!(
        client.call("nothing", json!([])),
        Err((33, "Procedure 'nothing' is not defined".to_owned()))
    );
}

#[test]
fn bad_bytes_get_an_error_and_harm_nobody() {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    let payloads: [(&[u8], u64); 6] = [
        (b"", 20),
        (b"\x91\x01", 20),
        (b"\x81\x00\x02\x81\x10\xcd\x02\x00", 69),
        (b"\x81\x00\x02\x82\x10\xcd\x02\x00\x21\x01", 20),
        (b"\x81\x00\x02\x82\x10\xcd\x02\x00\x21\xdd\xff\xff\xff\xff", 20),
        (b"\x81\x00\x7f", 48),
    ];
    for (payload, code) in payloads {
        client.queue_payload(payload);
        assert_eq!(client.receive().unwrap().outcome().unwrap_err().0, code, "{payload:x?}");
    }
    assert_eq!(client.insert(SPACE, json!([1, "x".repeat(2 << 20)])).unwrap_err().0, 110);

    for length in [&b"\xa5"[..], b"\xcf\xff\xff\xff\xff\xff\xff\xff\xff"] {
        let mut client = server.client();
        client.queue_bytes(length);
        assert_has(client.receive().unwrap().outcome().unwrap_err().1, "packet length");
        assert!(client.receive().is_err(), "the connection is closed");
    }
    client.fill([1]);
}

#[test]
fn mutated_requests_are_each_answered() {
    let server = Server::lycosa().with_space();
    let (mut client, mut random) = (server.client(), fastrand::Rng::with_seed(2));
    let format = json!([{"name": "id", "type": "unsigned"}, {"name": "n", "type": "number", "is_nullable": true}]);
    let templates = [
        (
            REPLACE,
            json!({"16": 280, "33": [SPACE, 1, "s512", "memtx", 0, {"temporary": false}, format]}),
        ),
        (
            REPLACE,
            json!({"16": 288, "33": [SPACE, 1, "n", "tree", {"unique": false}, [{"field": 1, "type": "number"}]]}),
        ),
        (REPLACE, json!({"16": SPACE, "33": [1, 2, "three", {"four": [5.5]}]})),
        (
            UPSERT,
            json!({"16": SPACE, "33": [1, 2], "21": 1, "40": [["+", "n", 1], [":", 3, -2, 1, "x"], ["#", 5, 1]]}),
        ),
        (
            UPDATE,
            json!({"16": SPACE, "32": [1], "33": [["!", -1, 0], ["&", 1, 3], ["=", 6, null]]}),
        ),
        (SELECT, select_body(SPACE, 1, 4, json!([2]))),
    ];
    for _ in 0..20_000 {
        let (kind, body) = random.choice(&templates).unwrap();
        let (mut payload, header_len) = (vec![0x81, 0x00, *kind as u8], 3);
        encode(body, &mut payload);
        for _ in 0..random.usize(0..3) {
            let at = random.usize(header_len..payload.len());
            payload[at] = if random.bool() { random.u8(..) } else { payload[at].wrapping_add(1) };
        }
        client.queue_payload(&payload);
        client.receive().unwrap();
    }
    let mut server = server;
    let before = server.tuples();
    server.restart();
    assert_eq!(server.tuples(), before, "whatever was accepted is replayed to the same result");
}

#[test]
fn a_client_that_does_not_read_its_replies_delays_nobody_and_loses_none() {
    let server = Server::lycosa().with_space();
    server.client().insert(SPACE, json!([1, "x".repeat(500_000)])).unwrap();
    let mut greedy = server.client();
    let syncs: Vec<_> =
        (0..200).map(|_| greedy.queue(SELECT, select_body(SPACE, 0, 0, json!([1])))).collect();
    let last = greedy.queue(INSERT, json!({"16": SPACE, "33": [3]}));
    greedy.flush().unwrap();
    assert_eq!(greedy.receive().unwrap().sync(), syncs[0]);
    server.client().fill([2]);
    assert_eq!(ids(&server.tuples()), [1, 2], "its later requests wait until it reads");
    assert!(syncs[1..].iter().chain([&last]).all(|sync| greedy.receive().unwrap().sync() == *sync));
}

#[test]
fn writes_are_refused_past_memtx_memory_and_accepted_again_after_a_delete() {
    let server = Server::lycosa().with("memtx_memory", 1_080_000).with_space();
    let (mut client, filler) = (server.client(), "x".repeat(100_000));
    let refusal = (0..20).find_map(|id| client.insert(SPACE, json!([id, filler])).err()).unwrap();
    assert_eq!((refusal.0, server.tuples().len()), (2, 10));
    client.delete(SPACE, json!([0])).unwrap();
    client.insert(SPACE, json!([10, filler])).unwrap();
}

#[test]
fn an_address_in_use_is_named() {
    let taken = unused_address();
    let _holder = std::net::TcpListener::bind(&taken).unwrap();
    assert_has(
        Server::lycosa().with("listen", taken.clone()).fail_to_start(),
        &format!("cannot listen on {taken}"),
    );
}

#[test]
#[ignore = "needs Python with the packages of tests/python/requirements.txt"]
fn the_python_client_logs_in_reads_and_writes() {
    let server = Server::lycosa().started();
    run_python("client.py", &[&server.address, PASSWORD]);
    assert_eq!(server.tuples(), [json!([1, "lycosa", 9]), json!([3, "hogna", 1])]);
}

#[test]
#[ignore = "needs Python with the packages of tests/python/requirements.txt"]
fn the_python_pool_tells_the_master_from_its_replica() {
    let master = Server::lycosa().with_space();
    let replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    replica.wait_until_running();
    run_python("pool.py", &[PASSWORD, &replica.address, &master.address]);
    assert_eq!(converged(&[&master, &replica]), [json!([1, "pooled"])]);
}

#[test]
#[ignore = "needs Python with the packages of tests/python/requirements.txt"]
fn asynctnt_pipelines_uses_streams_and_extension_types() {
    let server = Server::lycosa().with_space();
    run_python("asynchronous.py", &[&server.address, PASSWORD]);
    assert_eq!(ids(&server.tuples()), Vec::from_iter(1..=500));
}

#[test]
fn the_methods_of_a_space_answer_in_tarantools_shapes() {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    for (method, arguments, expected) in [
        (".s512:insert", json!([[1, 10]]), json!([[1, 10]])),
        ("[512]:replace", json!([[2, 20]]), json!([[2, 20]])),
        ("['s512']:upsert", json!([[2], [["+", 2, 1]]]), json!([])),
        (".s512:update", json!([1, [["=", 2, 11]]]), json!([[1, 11]])),
        (".s512:get", json!([2]), json!([[2, 21]])),
        (".s512:get", json!([[9]]), json!([])),
        (".s512:select", json!([]), json!([[[1, 11], [2, 21]]])),
        (
            ".s512:select",
            json!([2, {"iterator": "le", "limit": 1, "offset": 1}]),
            json!([[[1, 11]]]),
        ),
        (".s512:len", json!([]), json!([2])),
        (".s512:bsize", json!([]), json!([6])),
        (r#"["s512"].index["primary"]:count"#, json!([1, {"iterator": "GT"}]), json!([1])),
        (".s512.index[0]:max", json!([]), json!([[2, 21]])),
        (".s512.index.primary:delete", json!([2]), json!([[2, 21]])),
        (".s512:truncate", json!([]), json!([])),
        (".s512.index.primary:min", json!([]), json!([])),
        (".s512:get", json!([]), json!(19)),
        (".s512:insert", json!([5]), json!(22)),
        (".s512:select", json!([1, {"iterator": "sideways"}]), json!(72)),
        (".s512:vanish", json!([]), json!(33)),
        (".none:get", json!([1]), json!(33)),
    ] {
        let outcome =
            client.request(CALL, json!({"34": format!("box.space{method}"), "33": arguments}));
        assert_eq!(outcome.unwrap_or_else(|(code, _)| json!(code)), expected, "{method}");
    }
}

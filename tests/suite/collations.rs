//! Collations, beside a live Tarantool and in the logs of lycosa's first release.

use std::fs;

use crate::support::client::{INSERT, REPLACE};
use crate::support::server::Program;
use crate::support::*;

/// Blocks of Unicode, from Latin with its marks to Han, emoji and unassigned code points.
const BLOCKS: [(u32, u32); 30] = [
    (0x20, 0x7e),
    (0x41, 0x7a),
    (0xa0, 0x24f),
    (0x250, 0x36f),
    (0x370, 0x3ff),
    (0x400, 0x52f),
    (0x530, 0x5ff),
    (0x600, 0x6ff),
    (0x900, 0x97f),
    (0x980, 0x9ff),
    (0xa00, 0xaff),
    (0xb00, 0xbff),
    (0xc00, 0xcff),
    (0xd00, 0xdff),
    (0xe00, 0xeff),
    (0xf00, 0x109f),
    (0x10a0, 0x11ff),
    (0x1200, 0x13ff),
    (0x1e00, 0x1fff),
    (0x2000, 0x27ff),
    (0x2e80, 0x2fdf),
    (0x3000, 0x30ff),
    (0x3100, 0x4dff),
    (0x4e00, 0x9fff),
    (0xa000, 0xabff),
    (0xac00, 0xd7ff),
    (0xf900, 0xffff),
    (0x10000, 0x1efff),
    (0x1f000, 0x1faff),
    (0x20000, 0x323af),
];
const KNOWN: &str = "O'Brien O’Brien e\u{302}\u{323} e\u{323}\u{302} ê\u{323} ệ ch Ch cz dz dž lj ll ng ny aa å ae ä ß \
    ss v w V W i ı I İ y ij côte coté й и\u{306} ё ぁ あ ア ｱ かー カア 一 ⼀ \
    \u{105c8} \u{105c9} \u{105d2} \u{105d2}\u{307} \u{16120}z \u{16121} \u{16122} \u{1611e}\u{1611e}";

fn strings(random: &mut fastrand::Rng, count: usize) -> Vec<String> {
    let mut word = |_| {
        let (first, last) = BLOCKS[random.usize(..BLOCKS.len())];
        let letter = |_| match random.u8(..8) {
            0 => random.char('\u{300}'..='\u{331}'),
            _ => random.char(char::from_u32(first).unwrap()..=char::from_u32(last).unwrap()),
        };
        let len = 1 + first as usize % 3;
        (0..len).map(letter).collect()
    };
    (0..count).map(&mut word).chain(KNOWN.split(' ').map(str::to_owned)).collect()
}

/// The strings that stay when each replaces its equals, in their order.
fn sorted(client: &mut Client, collation: &Json, strings: &[String]) -> Vec<Json> {
    let part = json!({"field": 0, "type": "string", "collation": collation});
    client.insert(288, json!([SPACE, 0, "pk", "tree", {}, [part]])).unwrap();
    for some in strings.chunks(500) {
        let replies =
            client.pipeline(some.iter().map(|it| (REPLACE, json!({"16": SPACE, "33": [it]}))));
        assert!(replies.iter().all(Result::is_ok));
    }
    let tuples = client.tuples(SPACE);
    client.delete(288, json!([SPACE, 0])).unwrap();
    tuples
}

pub fn every_built_in_collation_has_the_same_equals_and_the_same_order(program: Program) {
    let servers =
        [Program::Lycosa, program].map(|it| Server::new(it).with("wal_mode", "none").started());
    let mut clients = servers.each_ref().map(Server::client);
    let [collations, theirs] = clients.each_mut().map(|client| client.tuples(276));
    assert!(collations == theirs && collations.len() > 270);
    for client in &mut clients {
        client.insert(280, json!([SPACE, 1, "s", "memtx", 0, {}, []])).unwrap();
    }
    let count = std::env::var("COLLATION_STRINGS").map_or(1500, |count| count.parse().unwrap());
    let mut differences = Vec::new();
    for (seed, collation) in (0..).zip(&collations) {
        let strings = strings(&mut fastrand::Rng::with_seed(seed), count);
        let [ours, theirs] =
            clients.each_mut().map(|client| sorted(client, &collation[0], &strings));
        if ours != theirs {
            let at = ours.iter().zip(&theirs).take_while(|(a, b)| a == b).count();
            let near = |rows: &[Json]| {
                Vec::from_iter(
                    rows[at..]
                        .iter()
                        .take(2)
                        .map(|it| it[0].as_str().unwrap().escape_unicode().to_string()),
                )
            };
            differences.push(format!(
                "{}: {:?} against {:?}",
                collation[1],
                near(&ours),
                near(&theirs)
            ));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn two_apostrophes_are_two_keys_except_in_the_logs_of_the_first_release() {
    let mut server = Server::lycosa().started();
    let (mut client, part) =
        (server.client(), json!({"field": 0, "type": "string", "collation": 2}));
    client.insert(280, json!([SPACE, 1, "s", "memtx", 0, {}, []])).unwrap();
    client.insert(288, json!([SPACE, 0, "pk", "tree", {}, [part]])).unwrap();
    for name in ["O'Brien", "O'Hara", "O'Neil", "O'Toole"] {
        client.request(INSERT, json!({"16": SPACE, "33": [name, 1]})).unwrap();
    }
    let mut replica = Server::lycosa().following(&[&server]).started();
    converged(&[&server, &replica]);
    replica.stop();
    client.delete(SPACE, json!(["O’Hara"])).unwrap();
    client.update(SPACE, json!(["o’neil"]), json!([["+", 1, 2]])).unwrap();
    client.upsert(SPACE, json!(["O’Toole", 0]), json!([["+", 1, 3]])).unwrap();
    client.request(REPLACE, json!({"16": SPACE, "33": ["O’Brien", 2]})).unwrap();
    server.restart();
    assert_eq!(server.tuples().len(), 6);

    // That release logs the same requests, under a header without this word.
    server.stop();
    for xlog in server.files("xlog") {
        let mut bytes = fs::read(&xlog).unwrap();
        let at = bytes.windows(7).position(|word| word == b" icu=72").unwrap();
        bytes.drain(at..at + 7);
        fs::write(xlog, bytes).unwrap();
    }
    server.start();
    assert_eq!(
        server.tuples(),
        [json!(["O'Neil", 3]), json!(["O'Toole", 4]), json!(["O’Brien", 2])]
    );
    replica.start();
    assert_has(replica.wait_for_upstream(1, "stopped").to_string(), "lycosa rejoin");
    assert_eq!(replica.tuples()[1..], server.tuples()[..2]);
}

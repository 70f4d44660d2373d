//! The conversations that were recorded from vshard, with lycosa in the place of each party.
//!
//! As the callee it is sent the recorded bytes, and [`reply_form`] names all that may differ in its reply. As the
//! caller it talks to a [`Mock`] or runs into a trap, and [`request_form`] names all that may differ in its request.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use lycosa::Node;
use rmpv::Value;

use super::*;
use crate::support::client::{CALL, ID, SELECT, WATCH};
use crate::support::proxy::{Proxy, Trap};
use crate::support::server::{PASSWORD, unused_address};

/// Each test runs for every release that has its files, and must send every request in them that was delivered.
macro_rules! replays {
    ($($test:ident: [$($file:literal),*],)*) => {
        const REPLAYED: &[&[&str]] = &[$(&[$($file),*]),*];

        mod replayed {
            $(#[test]
            #[ignore = "needs ../shared"]
            fn $test() {
                for release in super::releases_with(&[$($file),*]) {
                    let tapes = [$(super::Tape::open(&release, $file)),*];
                    super::$test(&tapes);
                    tapes.iter().for_each(super::Tape::assert_replayed);
                }
            })*
        }
    };
}

replays! {
    storages_answer_a_router_and_an_operator: ["bootstrap", "discovery", "ping", "call", "map_callrw", "service_calls", "wrong_bucket"],
    a_storage_negotiates_with_a_router: ["connect"],
    an_old_master_names_the_new_one: ["non_master"],
    named_storages_show_which_is_writable: ["non_master_auto"],
    a_bucket_is_sent_received_and_collected: ["transfer"],
    a_bucket_is_received_from_an_older_vshard: ["transfer_from_0_1_40"],
    a_transfer_that_breaks_before_sent_is_rolled_back: ["recovery_rollback"],
    a_transfer_that_breaks_after_sent_is_completed: ["recovery_forward"],
    a_rebalance_is_planned_and_carried_out: ["rebalance"],
}

fn names_in(folder: &str) -> Vec<String> {
    let entries = fs::read_dir(shared(&format!("fixtures/sharding/{folder}"))).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

fn releases_with(files: &[&str]) -> Vec<String> {
    let has_all = |release: &String| {
        shared(&format!("fixtures/sharding/{release}")).is_dir()
            && files.iter().all(|file| names_in(release).contains(&format!("{file}.jsonl")))
    };
    let releases: Vec<_> = names_in("").into_iter().filter(has_all).collect();
    assert!(!releases.is_empty(), "no release has {files:?}");
    releases
}

#[test]
#[ignore = "needs ../shared"]
fn every_recording_is_replayed() {
    for release in releases_with(&[]) {
        for name in names_in(&release) {
            let covers = |files: &&[&str]| {
                files.iter().any(|file| name == format!("{file}.jsonl"))
                    && releases_with(files).contains(&release)
            };
            assert!(REPLAYED.iter().any(covers), "nothing replays {release}/{name}");
        }
    }
}

/// As the test client decodes, but a tuple in extension 7 is its array: lycosa announces no feature that brings it.
fn plain(value: Value) -> Json {
    match value {
        Value::Nil => Json::Null,
        Value::Boolean(value) => value.into(),
        Value::Integer(number) => {
            number.as_u64().map_or_else(|| number.as_i64().into(), Json::from)
        }
        Value::F32(number) => number.into(),
        Value::F64(number) => number.into(),
        Value::String(text) => String::from_utf8_lossy(text.as_bytes()).into(),
        Value::Binary(bytes) => json!({"$bin": bytes}),
        Value::Ext(7, bytes) => values(&bytes).remove(1),
        Value::Ext(kind, bytes) => json!({"$ext": [kind, bytes]}),
        Value::Array(items) => items.into_iter().map(plain).collect(),
        Value::Map(entries) => {
            let key = |key: Value| key.as_str().map_or_else(|| key.to_string(), str::to_owned);
            entries.into_iter().map(|(name, value)| (key(name), plain(value))).collect()
        }
    }
}

fn values(mut bytes: &[u8]) -> Vec<Json> {
    std::iter::from_fn(|| rmpv::decode::read_value(&mut bytes).ok().map(plain)).collect()
}

fn remove(map: &mut Json, keys: &[&str]) {
    if let Some(map) = map.as_object_mut() {
        map.retain(|key, _| !keys.contains(&key.as_str()));
    }
}

/// The function and the arguments of a CALL, less what may differ.
fn request_form(body: &Json) -> Json {
    /// The caller chooses timeouts and the ids of refs.
    fn any_number(value: Option<&mut Json>) {
        value
            .filter(|value| value.is_number())
            .into_iter()
            .for_each(|value| *value = "a number".into());
    }
    let function = body["34"].as_str().unwrap_or_default().trim_start_matches("vshard.storage.");
    let mut arguments = body["33"].as_array().cloned().unwrap_or_default();
    let service = arguments.first().and_then(Json::as_str).unwrap_or_default().to_owned();
    match (function, service.as_str()) {
        // vshard ignores the arguments that lycosa adds to these two, and the numbers of its chunks.
        ("sync", _) => {
            arguments.truncate(1);
            any_number(arguments.get_mut(0))
        }
        ("bucket_recv", _) => {
            arguments.truncate(4);
            arguments.iter_mut().for_each(|options| remove(options, &["sequence"]))
        }
        // No arguments and an empty list are the same to a storage.
        ("call", _) => arguments.resize(4, json!([])),
        (_, "storage_ref" | "storage_ref_make_with_buckets") => {
            arguments.iter_mut().take(3).for_each(|argument| any_number(Some(argument)))
        }
        (_, "storage_map" | "storage_unref" | "storage_bucket_checkpoint") => {
            any_number(arguments.get_mut(1))
        }
        // vshard has a default for the timeout, and ignores `with_troubles`.
        (_, "info") => {
            arguments.iter_mut().for_each(|options| remove(options, &["timeout", "with_troubles"]))
        }
        _ => arguments.iter_mut().for_each(|options| any_number(options.get_mut("timeout"))),
    }
    json!([function, arguments])
}

/// The type and the body of a reply, less what may differ. So the sync and the schema version are left out.
fn reply_form(header: &Json, body: &Json, release: &str) -> Json {
    fn visit(value: &mut Json, release: &str) {
        if value.get("base_type").is_some() {
            // Where in Tarantool's source an error arose, and the details that only 3.3 adds.
            remove(value, &["trace", "name", "details", "func"]);
            // lycosa's stand-in for `details`.
            remove(value, &["original_code"]);
        }
        if let Some(upstream) = value.get_mut("master_upstream") {
            ["idle", "lag"]
                .into_iter()
                .for_each(|key| upstream[key] = upstream[key].is_number().into());
        }
        // It counts the rows of the schema, and its component 0 those of local spaces.
        if let Some(vclock) = value.get_mut("vclock") {
            *vclock = vclock["1"].is_u64().into();
        }
        // lycosa behaves as 3.3, which has instance names and shows both tuples of a duplicate.
        if release == "2.6" {
            if value.get("is_master").is_some() && value["name"].is_null() {
                remove(value, &["name"]);
            }
            if let Some(text) = value.as_str().filter(|text| text.starts_with("Duplicate key")) {
                *value = text.split(" with old tuple").next().unwrap().replace('"', "'").into();
            }
        }
        match value {
            Json::Array(items) => items.iter_mut().for_each(|item| visit(item, release)),
            Json::Object(map) => map.values_mut().for_each(|item| visit(item, release)),
            _ => {}
        }
    }
    let mut body = body.clone();
    // The formats for extension 7.
    remove(&mut body, &["96"]);
    if let Some(text) = body["49"].as_str() {
        // A raised error is JSON, in any order. The rest of its stack entry tells of Lua's source.
        let parse = |text: &str| text.parse::<Json>().unwrap_or(text.into());
        let entry = &body["82"]["0"][0];
        body =
            json!({"message": parse(text), "stack": [entry["5"], entry["3"].as_str().map(parse)]});
    }
    visit(&mut body, release);
    json!([header["0"], body])
}

struct Tape(Vec<Exchange>);

struct Exchange {
    release: String,
    /// Its file and line.
    place: String,
    from: String,
    to: String,
    bytes: Vec<u8>,
    header: Json,
    body: Json,
    /// A header and a body.
    reply: Option<(Json, Json)>,
    is_due: Cell<bool>,
}

impl Tape {
    fn open(release: &str, file: &str) -> Self {
        let path = format!("fixtures/sharding/{release}/{file}.jsonl");
        let mut exchanges = Vec::<Exchange>::new();
        for (number, line) in (1..).zip(fs::read_to_string(shared(&path)).unwrap().lines()) {
            let line: Json = line.parse().unwrap();
            let (from, to) = line["direction"].as_str().unwrap().split_once("->").unwrap();
            let bytes = hex::decode(line["hex"].as_str().unwrap()).unwrap();
            let [_, header, body] = values(&bytes).try_into().unwrap();
            if (1..0x8000).contains(&header["0"].as_u64().unwrap()) {
                exchanges.push(Exchange {
                    release: release.into(),
                    place: format!("{path}:{number}"),
                    from: from.into(),
                    to: to.into(),
                    bytes,
                    header,
                    body,
                    reply: None,
                    is_due: (line["lost"] != true).into(),
                });
            } else {
                let request = exchanges.iter_mut().rfind(|request| {
                    request.from == to && request.to == from && request.header["1"] == header["1"]
                });
                request.unwrap().reply = Some((header, body));
            }
        }
        Self(exchanges)
    }

    /// The order of these is the same in each release, unlike that of the whole.
    #[track_caller]
    fn between<const N: usize>(&self, from: &str, to: &str) -> [&Exchange; N] {
        let found = self.0.iter().filter(|exchange| exchange.from == from && exchange.to == to);
        Vec::from_iter(found).try_into().unwrap_or_else(|_| panic!("not {N} from {from} to {to}"))
    }

    fn assert_replayed(&self) {
        for exchange in &self.0 {
            assert!(!exchange.is_due.get(), "{} was not replayed", exchange.place);
        }
    }
}

impl Exchange {
    fn form(&self) -> Json {
        request_form(&self.body)
    }

    fn results(&self) -> &Json {
        &self.reply.as_ref().unwrap().1["48"]
    }

    fn send(&self, client: &mut Client) -> client::Frame {
        self.is_due.set(false);
        client.queue_bytes(&self.bytes);
        client.receive().unwrap()
    }

    fn replay(&self, client: &mut Client) {
        self.replay_expecting(client, &self.reply.as_ref().unwrap().1);
    }

    fn replay_expecting(&self, client: &mut Client, body: &Json) {
        let (frame, header) = (self.send(client), &self.reply.as_ref().unwrap().0);
        assert_eq!(frame.header["1"], self.header["1"]);
        let found = reply_form(&frame.header, &frame.body, &self.release);
        let recorded = reply_form(header, body, &self.release);
        assert_eq!(found, recorded, "{}: {}", self.place, self.form());
    }

    /// lycosa has sent this request into the trap. Its addressee is then in the recorded state.
    fn replay_at(&self, trap: &Trap) {
        let (address, bytes) = trap.first_catch();
        let forms: Vec<_> = values(&bytes)
            .iter()
            .filter(|body| body.get("34").is_some())
            .map(request_form)
            .collect();
        assert!(
            forms.contains(&self.form()),
            "{}: {} is not in {forms:?}",
            self.place,
            self.form()
        );
        self.replay(&mut log_in(&address));
        trap.open();
    }
}

/// As the user that routers and storages are.
fn log_in(address: &str) -> Client {
    wait_for("the storage's user", || {
        let mut client = Client::connect(address).ok()?;
        client.log_in("storage", "secret").ok().map(|_| client)
    })
}

fn connect(cluster: &Cluster, at: At) -> Client {
    log_in(&cluster.node(at).address)
}

/// `a1` is [`A1`].
fn place_of(name: &str) -> At {
    ((name.as_bytes()[0] - b'a').into(), (name.as_bytes()[1] - b'1').into())
}

/// A peer that gives the results it has been told to, and holds any other call until it is told.
#[derive(Clone, Default)]
struct Mock(Arc<(Mutex<Script>, Condvar)>);

#[derive(Default)]
struct Script {
    /// By the form of the request.
    results: BTreeMap<String, Json>,
    heard: Vec<Json>,
    is_over: bool,
}

/// Lets the calls go that are still held.
struct Peer(Mock);

impl Drop for Peer {
    fn drop(&mut self) {
        self.0.edit(|script| script.is_over = true);
    }
}

impl Mock {
    fn edit<T>(&self, edit: impl FnOnce(&mut Script) -> T) -> T {
        let outcome = edit(&mut self.0.0.lock().unwrap());
        self.0.1.notify_all();
        outcome
    }

    fn serve(&self, mut socket: TcpStream) -> Option<()> {
        let version = "Tarantool 2.6.0 (Binary) 00000000-0000-0000-0000-000000000000";
        socket.write_all(format!("{version:63}\n{:63}\n", "A".repeat(43) + "=").as_bytes()).ok()?;
        let writer = Arc::new(Mutex::new(socket.try_clone().ok()?));
        loop {
            let mut payload =
                vec![0; rmpv::decode::read_value(&mut socket).ok()?.as_u64()? as usize];
            socket.read_exact(&mut payload).ok()?;
            let (request, mock, writer) = (values(&payload), self.clone(), writer.clone());
            thread::spawn(move || {
                let body = if request[0]["0"] == CALL {
                    json!({"48": mock.results(request_form(&request[1]))?})
                } else if request[0]["0"] == SELECT {
                    json!({"48": []})
                } else {
                    json!({})
                };
                let mut reply = Vec::new();
                client::encode(
                    &json!({"0": 0, "1": request[0]["1"].as_u64().unwrap_or(0), "5": 1}),
                    &mut reply,
                );
                client::encode(&body, &mut reply);
                let frame = [&[0xce][..], &(reply.len() as u32).to_be_bytes(), &reply].concat();
                writer.lock().unwrap().write_all(&frame).ok()
            });
        }
    }

    fn results(&self, form: Json) -> Option<Json> {
        let (mut script, key) = (self.0.0.lock().unwrap(), form.to_string());
        script.heard.push(form);
        let is_held = |script: &mut Script| !script.is_over && !script.results.contains_key(&key);
        self.0.1.wait_while(script, is_held).unwrap().results.get(&key).cloned()
    }
}

impl Peer {
    /// Takes the place of a member that is not started.
    fn at(cluster: &mut Cluster, (set, member): At) -> Self {
        let (listener, peer) = (TcpListener::bind("127.0.0.1:0").unwrap(), Self(Mock::default()));
        cluster.sets[set].members[member].proxy =
            Proxy::to_address(&listener.local_addr().unwrap().to_string());
        let mock = peer.0.clone();
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let mock = mock.clone();
                thread::spawn(move || mock.serve(socket));
            }
        });
        // What lycosa asks beyond vshard: a sender and a receiver that the other's replicas are up to
        // date, a new master whether its buckets have later copies, and a router to note a bootstrap.
        for is_under_way in [json!(true), json!(false), Json::Null] {
            peer.say("_call", json!(["bootstrap_under_way", is_under_way]), json!([false]));
        }
        peer.say("sync", json!([0]), json!([true]));
        peer.say("buckets_info", json!([]), json!([{}]));
        peer
    }

    fn set(&self, form: Json, results: Json) {
        self.0.edit(|script| {
            if script.results.insert(form.to_string(), results).is_some() {
                script.heard.retain(|heard| *heard != form);
            }
        });
    }

    /// For a call that the recording does not have.
    fn say(&self, function: &str, arguments: Json, results: Json) {
        self.set(request_form(&json!({"34": function, "33": arguments})), results);
    }

    /// lycosa asks for that before a transfer, before it takes a first chunk, and before it collects.
    fn has_bucket(&self, bucket: u64, rows: Json) {
        self.say("_call", json!(["recovery_bucket_stat", bucket]), rows);
    }

    /// From now on.
    fn answers(&self, exchange: &Exchange) {
        self.set(exchange.form(), exchange.results().clone());
    }

    /// Since its answer last changed.
    fn hears(&self, exchange: &Exchange) {
        let form = exchange.form();
        let _on_failure = Heard(&self.0);
        wait_until(&format!("{form} of {}", exchange.place), || {
            self.0.edit(|script| script.heard.contains(&form))
        });
    }

    fn is_asked(&self, exchange: &Exchange) {
        self.answers(exchange);
        self.hears(exchange);
    }
}

/// Shows what came instead.
struct Heard<'a>(&'a Mock);

impl Drop for Heard<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let heard =
                self.0.edit(|script| Vec::from_iter(script.heard.iter().map(Json::to_string)));
            eprintln!("the mock heard {:#?}", std::collections::BTreeSet::from_iter(heard));
        }
    }
}

const NOTES: u32 = 601;

/// With both recorded spaces, and a run of buckets.
fn start(cluster: &mut Cluster, set: usize, buckets: Option<(u64, u64)>) {
    cluster.start_set(set);
    let mut client = cluster.node(cluster.master(set)).client();
    client.insert(280, json!([NOTES, 1, "notes", "memtx", 0, {}, []])).unwrap();
    client.insert(288, json!([NOTES, 0, "pk", "tree", {"unique": true}, [[0, "string"]]])).unwrap();
    client
        .insert(288, json!([NOTES, 1, "bucket_id", "tree", {"unique": false}, [[1, "unsigned"]]]))
        .unwrap();
    if let Some(run) = buckets {
        assert_eq!(storage_call(&mut client, "bucket_force_create", json!(run)), yes());
    }
    cluster.sync(set);
}

/// The set `a` in this process, since the binary has no `echo` and no `soft`. Its first member is writable.
struct Embedded {
    addresses: [String; 2],
    _nodes: [Node; 2],
    _folders: [tempfile::TempDir; 2],
}

impl Embedded {
    fn start(ids: [&str; 2], sharding: impl Fn([Json; 2]) -> Json) -> Self {
        let addresses = [(); 2].map(|()| unused_address());
        let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let sharding = sharding(Self::entries(&addresses));
        let is_auto = sharding["a"]["master"] == "auto";
        let nodes = [0, 1].map(|at| {
            let mut node =
                Node::builder().data_dir(folders[at].path()).sharding(&sharding, ids[at]);
            if is_auto {
                node = node.option("read_only", at == 1);
            }
            node.admin_password(PASSWORD)
                .option("replication_timeout", 0.3)
                .procedure("echo", |_, arguments: Vec<u64>| Ok(arguments.first().copied()))
                .procedure("soft", |_, _: Vec<u64>| Ok(None::<u64>))
                .start()
                .unwrap()
        });
        let set = Self { addresses, _nodes: nodes, _folders: folders };
        wait_until("the bootstrap", || {
            storage_call(&mut set.admin(0), "bucket_force_create", json!([1, 1500])) == yes()
        });
        assert_eq!(storage_call(&mut set.admin(0), "sync", json!([TIMEOUT.as_secs()])), yes());
        set
    }

    fn entries(addresses: &[String; 2]) -> [Json; 2] {
        addresses.each_ref().map(|address| json!({"uri": format!("storage:secret@{address}")}))
    }

    fn led_by(master: usize, mut entries: [Json; 2]) -> Json {
        entries[master]["master"] = true.into();
        json!({set_id(A): {"replicas": {member_id(A1): entries[0], member_id(A2): entries[1]}}})
    }

    fn by_uuid() -> Self {
        Self::start([&member_id(A1), &member_id(A2)], |entries| Self::led_by(0, entries))
    }

    fn admin(&self, member: usize) -> Client {
        let mut client = log_in(&self.addresses[member]);
        client.log_in("admin", PASSWORD).unwrap();
        client
    }

    fn replay(&self, exchange: &Exchange) {
        let mut client = log_in(&self.addresses[place_of(&exchange.to).1]);
        let mut results = exchange.results().as_array().unwrap().clone();
        // A Rust procedure has one result, and a nil at the end is cut.
        if results[0] == true {
            results.truncate(if results.get(1).is_some_and(Json::is_null) { 1 } else { 2 });
        }
        exchange.replay_expecting(&mut client, &json!({"48": results}));
    }
}

fn storages_answer_a_router_and_an_operator(tapes: &[Tape; 7]) {
    let (mut cluster, embedded) = (Cluster::of(&[2, 1], 3000), Embedded::by_uuid());
    [A, B].into_iter().for_each(|set| start(&mut cluster, set, None));
    // Map refs belong to a connection.
    let mut clients = BTreeMap::new();
    let [before @ .., after_the_move] = tapes;
    let mut replay = |exchange: &Exchange| {
        let client = clients
            .entry((exchange.from.clone(), exchange.to.clone()))
            .or_insert_with(|| connect(&cluster, place_of(&exchange.to)));
        exchange.replay(client);
    };
    for exchange in before.iter().flat_map(|tape| &tape.0) {
        if exchange.to == "a2" {
            cluster.sync(A);
            cluster.node(A2).wait_for_upstream(1, "follow");
            let tuples = cluster.node(A1).client().tuples(KV);
            wait_until("the replica's tuples", || cluster.node(A2).client().tuples(KV) == tuples);
        }
        let refusal = exchange.reply.as_ref().unwrap().1["49"].as_str().unwrap_or_default();
        if refusal.contains("disabled explicitly") {
            cluster.call(A1, "disable", json!([])).unwrap();
            replay(exchange);
            cluster.call(A1, "enable", json!([])).unwrap();
        } else if exchange.from == "router"
            && matches!(exchange.body["33"][2].as_str(), Some("echo" | "soft"))
        {
            embedded.replay(exchange);
        } else {
            replay(exchange);
        }
    }
    assert_eq!(cluster.send(1, A, B), yes());
    cluster.wait_for_status(A1, 1, "none");
    after_the_move.0.iter().for_each(replay);
}

fn a_storage_negotiates_with_a_router([tape]: &[Tape; 1]) {
    let cluster = Cluster::of(&[1], 1).bootstrapped();
    let mut client = Client::connect(&cluster.node(A1).address).unwrap();
    let [id, watch, acknowledgement] = tape.between("router", "a1");
    assert_eq!([id, watch].map(|exchange| exchange.header["0"].clone()), [ID, WATCH]);
    let (found, recorded) = (id.send(&mut client), &id.reply.as_ref().unwrap().1);
    // lycosa has fewer features, and so an older version. Without 8 and 9, no tuple comes in extension 7.
    let features = found.body["85"].as_array().unwrap();
    assert!(features.iter().all(|feature| recorded["85"].as_array().unwrap().contains(feature)));
    assert!(features.iter().all(|feature| feature != 8 && feature != 9), "{features:?}");
    assert!((1..=recorded["84"].as_u64().unwrap()).contains(&found.body["84"].as_u64().unwrap()));
    assert_eq!((&found.header["0"], &found.body["91"]), (&json!(0), &recorded["91"]));

    // The recording leaves out the event that the second WATCH acknowledges.
    assert_eq!(watch.send(&mut client).body, json!({"87": "box.shutdown"}));
    acknowledgement.is_due.set(false);
    client.queue_bytes(&acknowledgement.bytes);
    assert_eq!(client.request(client::PING, json!({})), Ok(Json::Null));
}

fn an_old_master_names_the_new_one([tape]: &[Tape; 1]) {
    let set = Embedded::by_uuid();
    let config = json!({"sharding": Embedded::led_by(1, Embedded::entries(&set.addresses))});
    for at in [A1, A2] {
        storage_call(&mut set.admin(at.1), "cfg", json!([config, member_id(at)])).unwrap();
    }
    tape.0.iter().for_each(|exchange| set.replay(exchange));
}

fn named_storages_show_which_is_writable([tape]: &[Tape; 1]) {
    let sharding =
        |[a1, a2]: [Json; 2]| json!({"a": {"master": "auto", "replicas": {"a1": a1, "a2": a2}}});
    let set = Embedded::start(["a1", "a2"], sharding);
    for member in [0, 1] {
        set.admin(member).call("box.cfg", json!([{"read_only": member == 0}])).unwrap();
    }
    tape.0.iter().for_each(|exchange| set.replay(exchange));
}

/// The set `a`, with the tuples of a recorded chunk, and a mock of `b1`.
fn sender(chunk: &Exchange) -> (Cluster, Peer) {
    let mut cluster = Cluster::of(&[2, 1], 3000);
    let receiver = Peer::at(&mut cluster, B1);
    start(&mut cluster, A, Some((1, 1500)));
    for (space, tuples) in tuples_in(chunk) {
        tuples
            .into_iter()
            .for_each(|tuple| _ = cluster.node(A1).client().insert(space, tuple).unwrap());
    }
    receiver.has_bucket(chunk.body["33"][0].as_u64().unwrap(), json!([]));
    (cluster, receiver)
}

/// The addressee of a recorded chunk, and a mock of its sender.
fn receiver(chunk: &Exchange) -> (Cluster, Peer) {
    let (mut cluster, arguments) = (Cluster::of(&[1, 1], 3000), &chunk.body["33"]);
    let sender = Peer::at(&mut cluster, place_of(&chunk.from));
    start(&mut cluster, place_of(&chunk.to).0, Some((1501, 1500)));
    let mut row = json!({"id": arguments[0], "status": "sending", "is_transfering": true});
    if let Some(generation) = arguments[3].get("generation") {
        row["generation"] = generation.clone();
    }
    sender.has_bucket(arguments[0].as_u64().unwrap(), json!([row]));
    (cluster, sender)
}

fn tuples_in(chunk: &Exchange) -> Vec<(u32, Vec<Json>)> {
    let part = |part: &Json| {
        (if part[0] == "kv" { KV } else { NOTES }, part[1].as_array().unwrap().clone())
    };
    chunk.body["33"][2].as_array().unwrap().iter().map(part).collect()
}

#[track_caller]
fn assert_owns(cluster: &Cluster, at: At, chunk: &Exchange) {
    cluster.wait_for_status(at, chunk.body["33"][0].as_u64().unwrap(), "active");
    for (space, tuples) in tuples_in(chunk) {
        assert_eq!(cluster.node(at).client().tuples(space), tuples);
    }
}

#[track_caller]
fn assert_collects(cluster: &Cluster, at: At, bucket: u64) {
    cluster.wait_for_status(at, bucket, "none");
    assert_eq!([KV, NOTES].map(|space| cluster.node(at).client().tuples(space).len()), [0, 0]);
}

fn a_bucket_is_sent_received_and_collected([tape]: &[Tape; 1]) {
    let ([test_send, test_gc], [chunk, last]) =
        (tape.between("a1", "a2"), tape.between("a1", "b1"));
    let questions: [_; 2] = tape.between("b1", "a1");

    let (cluster, b1) = sender(chunk);
    let (readonly, collection) = (cluster.trap(READONLY), cluster.trap(COLLECTION));
    let mut sending = cluster.begin_send(1, A, B);
    test_send.replay_at(&readonly);
    b1.is_asked(chunk);
    b1.is_asked(last);
    assert_eq!(sending.receive().unwrap().outcome(), yes());
    test_gc.replay_at(&collection);
    assert_collects(&cluster, A1, 1);
    questions.into_iter().for_each(|question| question.replay(&mut connect(&cluster, A1)));

    let (cluster, a1) = receiver(chunk);
    let mut client = connect(&cluster, B1);
    [chunk, last].into_iter().for_each(|exchange| exchange.replay(&mut client));
    a1.hears(questions[0]);
    assert_owns(&cluster, B1, chunk);
}

fn a_bucket_is_received_from_an_older_vshard([tape]: &[Tape; 1]) {
    let ([chunk, last], [question]) = (tape.between("b1", "a1"), tape.between("a1", "b1"));
    let (cluster, b1) = receiver(chunk);
    let mut client = connect(&cluster, A1);
    chunk.replay(&mut client);
    b1.hears(question);
    b1.answers(question);
    last.replay(&mut client);
    assert_owns(&cluster, A1, chunk);

    // The rest went to the old sender's set.
    let (mut cluster, [test_gc]) = (Cluster::of(&[1, 2], 3000), tape.between("b1", "b2"));
    [(A, None), (B, Some((1, 1500)))]
        .into_iter()
        .for_each(|(set, buckets)| start(&mut cluster, set, buckets));
    let (sent, collection) = (cluster.trap(LAST_MESSAGE), cluster.trap(COLLECTION));
    let _sending = cluster.begin_send(1, B, A);
    sent.first_catch();
    // 0.1.40 has no generations.
    let mut row = question.results()[0].clone();
    row["generation"] = 1.into();
    question.replay_expecting(&mut connect(&cluster, B1), &json!({"48": [row]}));
    sent.open();
    test_gc.replay_at(&collection);
}

/// Kills `a1`, whose first call as the new master is the checkpoint.
fn restart_sender(cluster: &mut Cluster, meanwhile: impl FnOnce(), checkpoint: &Exchange) {
    cluster.node_mut(A1).kill();
    meanwhile();
    let trap = cluster.trap(b"storage_bucket_checkpoint");
    cluster.start(A1);
    checkpoint.replay_at(&trap);
    cluster.ready_master(A);
}

fn a_transfer_that_breaks_before_sent_is_rolled_back([tape]: &[Tape; 1]) {
    let [test_send, checkpoint] = tape.between("a1", "a2");
    let [chunk, is_receiving, is_gone, is_still_gone] = tape.between("a1", "b1");
    let [is_in_transfer, is_abandoned] = tape.between("b1", "a1");

    let (mut cluster, b1) = sender(chunk);
    let readonly = cluster.trap(READONLY);
    let _sending = cluster.begin_send(4, A, B);
    test_send.replay_at(&readonly);
    b1.hears(chunk);
    is_in_transfer.replay(&mut connect(&cluster, A1));
    restart_sender(&mut cluster, || b1.answers(is_receiving), checkpoint);
    b1.hears(is_receiving);
    is_abandoned.replay(&mut connect(&cluster, A1));
    b1.answers(is_gone);
    assert_owns(&cluster, A1, chunk);

    let (cluster, a1) = receiver(chunk);
    a1.answers(is_in_transfer);
    chunk.replay(&mut connect(&cluster, B1));
    a1.hears(is_in_transfer);
    is_receiving.replay(&mut connect(&cluster, B1));
    a1.answers(is_abandoned);
    assert_collects(&cluster, B1, 4);
    [is_gone, is_still_gone]
        .into_iter()
        .for_each(|question| question.replay(&mut connect(&cluster, B1)));
}

fn a_transfer_that_breaks_after_sent_is_completed([tape]: &[Tape; 1]) {
    let ([test_send, checkpoint, test_gc], [chunk, last]) =
        (tape.between("a1", "a2"), tape.between("a1", "b1"));
    let [is_sent, is_gone, is_still_gone] = tape.between("b1", "a1");

    let (mut cluster, b1) = sender(chunk);
    let (readonly, collection) = (cluster.trap(READONLY), cluster.trap(COLLECTION));
    let _sending = cluster.begin_send(5, A, B);
    test_send.replay_at(&readonly);
    b1.is_asked(chunk);
    b1.hears(last);
    is_sent.replay(&mut connect(&cluster, A1));
    // Unlike vshard, lycosa keeps the tuples until another set serves them.
    let served = json!([{"id": 5, "status": "active", "generation": 1}]);
    restart_sender(&mut cluster, || b1.has_bucket(5, served), checkpoint);
    test_gc.replay_at(&collection);
    assert_collects(&cluster, A1, 5);
    [is_gone, is_still_gone]
        .into_iter()
        .for_each(|question| question.replay(&mut connect(&cluster, A1)));

    let (cluster, a1) = receiver(chunk);
    chunk.replay(&mut connect(&cluster, B1));
    a1.is_asked(is_sent);
    assert_eq!(cluster.status(B1, 5), "receiving");
    a1.answers(is_gone);
    assert_owns(&cluster, B1, chunk);
}

fn a_rebalance_is_planned_and_carried_out([tape]: &[Tape; 1]) {
    let start_a = |cluster: &mut Cluster| {
        cluster.sets[A].master = Some(1);
        start(cluster, A, Some((1, 1496)));
        let pin = |bucket| (CALL, json!({"34": "vshard.storage.bucket_pin", "33": [bucket]}));
        assert!(
            cluster
                .node(A2)
                .client()
                .pipeline((1..=1200).map(pin))
                .iter()
                .all(|outcome| *outcome == yes())
        );
    };
    let mut cluster = Cluster::of(&[2, 1, 1], 3000);
    cluster.options["rebalancer_max_sending"] = 15.into();
    start_a(&mut cluster);
    [(B, Some((1497, 1504))), (C, None)]
        .into_iter()
        .for_each(|(set, buckets)| start(&mut cluster, set, buckets));
    tape.0
        .iter()
        .for_each(|exchange| exchange.replay(&mut connect(&cluster, place_of(&exchange.to))));
    cluster.settled(&[1200, 900, 900]);

    let mut cluster = Cluster::of(&[2, 1, 1], 3000);
    let [b1, c1] = [B1, C1].map(|at| Peer::at(&mut cluster, at));
    start_a(&mut cluster);
    let ([_, own_routes], [state_of_b, routes]) =
        (tape.between("a2", "a2"), tape.between("a2", "b1"));
    let ([state_of_c], trap) = (tape.between("a2", "c1"), Trap::new(b"rebalancer_apply_routes"));
    cluster.proxy(A2).arm(&trap);
    cluster.options["rebalancer_mode"] = "auto".into();
    cluster.configure(A2);
    b1.is_asked(state_of_b);
    c1.is_asked(state_of_c);
    assert_eq!(request_form(&values(&trap.first_catch().1)[2]), own_routes.form());
    trap.open();
    b1.is_asked(routes);
}

/// `lycosa router`, among mocks that answer the recorded health checks.
struct Stage {
    router: Server,
    peers: BTreeMap<&'static str, Peer>,
    _cluster: Cluster,
}

impl Stage {
    fn new(release: &str, discovery_mode: &str) -> Self {
        let mut cluster = Cluster::of(&[2, 1], 3000);
        cluster.options["discovery_mode"] = discovery_mode.into();
        let peers = BTreeMap::from(
            ["a1", "a2", "b1"].map(|name| (name, Peer::at(&mut cluster, place_of(name)))),
        );
        let pings = Tape::open(release, "ping");
        let ([master], [replica]) = (pings.between("router", "a1"), pings.between("router", "a2"));
        let checks = [("a1", master), ("a2", replica), ("b1", master)];
        checks.into_iter().for_each(|(name, ping)| peers[name].answers(ping));
        let router = cluster.router();
        checks.into_iter().for_each(|(name, ping)| peers[name].hears(ping));
        Self { router, peers, _cluster: cluster }
    }

    /// Returns the results of the router's function, which must make all these requests.
    fn run(&self, exchanges: &[Exchange], function: &str, arguments: Json) -> Json {
        exchanges.iter().for_each(|exchange| self.peers[&*exchange.to].answers(exchange));
        let results = route(&self.router, function, arguments).unwrap();
        exchanges.iter().for_each(|exchange| self.peers[&*exchange.to].hears(exchange));
        results
    }

    /// As the recorded `vshard.storage.call` asks.
    fn call(&self, exchanges: &[Exchange]) -> Json {
        let last = exchanges.last().unwrap();
        let arguments = &last.form()[1];
        let function = match (arguments[1] == "write", &*last.to) {
            (true, _) => "callrw",
            (false, "a2") => "callre",
            (false, _) => "callro",
        };
        self.run(
            exchanges,
            function,
            json!([arguments[0], arguments[2], arguments[3], patiently()]),
        )
    }
}

#[test]
#[ignore = "needs ../shared"]
fn the_router_makes_the_recorded_requests_and_understands_their_replies() {
    for release in releases_with(&[]) {
        let tape = |file| Tape::open(&release, file).0;
        let (bootstrap, discovery) = (tape("bootstrap"), tape("discovery"));
        let stage = Stage::new(&release, "off");
        assert_eq!(stage.run(&bootstrap[..4], "bootstrap", json!([patiently()])), json!([true]));
        assert_eq!(
            stage.run(&bootstrap[4..], "bootstrap", json!([patiently()]))[1]["name"],
            "NON_EMPTY"
        );

        let (stage, pages) = (Stage::new(&release, "on"), &discovery[3..]);
        stage.run(pages, "discovery_wakeup", json!([]));
        wait_until("the discovery", || {
            route(&stage.router, "info", json!([])).unwrap()[0]["bucket"]["available_rw"] == 3000
        });

        let stage = Stage::new(&release, "off");
        // lycosa asks every set at once, so as to notice a bucket that is active twice.
        discovery[..3].iter().for_each(|lookup| stage.peers[&*lookup.to].answers(lookup));
        for bucket in [1, 21] {
            let mut absent = discovery[1].results().clone();
            absent[1]["bucket_id"] = bucket.into();
            stage.peers["b1"].say("bucket_stat", json!([bucket]), absent);
        }
        for call in tape("call").chunks(1) {
            let (results, recorded) = (stage.call(call), call[0].results().as_array().unwrap());
            match &recorded[..] {
                [Json::Bool(false), error] => {
                    assert_eq!(
                        (&results[0], &results[1]["message"]),
                        (&Json::Null, &error["message"])
                    )
                }
                [_] => assert_eq!(results, json!([null])),
                // As vshard's router, it passes on a nil with its error, and otherwise one result.
                [_, Json::Null, error] => assert_eq!(results, json!([null, error])),
                _ => assert_eq!(results, json!([recorded[1]]), "{}", call[0].place),
            }
        }
        stage.peers["a1"].hears(&discovery[0]);

        // It asks whoever has granted a ref whether that is still the master.
        for name in ["a1", "b1"] {
            stage.peers[name].say("_call", json!(["info"]), json!([{"is_master": true}]));
        }
        let map = tape("map_callrw");
        let count = |options| json!(["box.space.kv:count", [], options]);
        assert_eq!(
            stage.run(&map[..4], "map_callrw", count(patiently())),
            json!([{set_id(A): [2], set_id(B): [0]}])
        );
        let options = json!({"bucket_ids": [1], "timeout": TIMEOUT.as_secs()});
        assert_eq!(stage.run(&map[4..6], "map_callrw", count(options)), json!([{set_id(A): [2]}]));
        // Without the two `storage_unref`: a `storage_map` has dropped its ref, as their replies show.
        assert_eq!(
            stage.run(&map[6..10], "map_callrw", json!(["nope", [], patiently()]))[1]["code"],
            33
        );

        assert_eq!(stage.call(&tape("wrong_bucket")[..2]), json!([[1, 1, "uno"]]));
        // It goes on to the master that the refusal names, where vshard's needs a new configuration.
        stage.peers["a1"].say("bucket_stat", json!([21]), json!([{"id": 21, "status": "active"}]));
        let switch = tape("non_master");
        [("a1", false), ("a2", true)].into_iter().for_each(|(name, is_master)| {
            let info = json!([{"is_master": is_master}]);
            stage.peers[name].say("_call", json!(["info"]), info)
        });
        assert_eq!(stage.call(&switch[1..]), json!([1]));
    }
}

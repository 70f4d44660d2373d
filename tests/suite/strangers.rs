//! Connections that never log in cost the node neither its files nor its clients.

use std::fs;
use std::net::{SocketAddrV4, TcpStream};

use rustix::process::{Resource, Rlimit, prlimit};

use crate::support::client::{AUTH, PING};
use crate::support::server::PASSWORD;
use crate::support::*;

const VOTE: u32 = 68;

fn with_few_descriptors() -> Server {
    let server = Server::lycosa().with("login_timeout", 1000).with_space();
    let limit = Rlimit { current: Some(256), maximum: Some(256) };
    prlimit(Some(server.pid()), Resource::Nofile, limit).unwrap();
    server
}

/// A checkpoint opens a snapshot, and the write after it an xlog.
fn assert_opens_files(client: &mut Client) {
    client.fill([1]);
    client.call("box.snapshot", json!([])).unwrap();
    client.fill([2]);
}

#[track_caller]
fn assert_closed(client: &mut Client, reason: &str) {
    assert_has(client.receive().unwrap().outcome().unwrap_err().1, reason);
    assert!(client.receive().is_err());
}

#[test]
fn strangers_who_fill_the_table_make_room_for_files_clients_and_replicas() {
    let server = with_few_descriptors();
    let (mut early, mut oldest) = (server.client(), Client::connect(&server.address).unwrap());
    let _strangers: Vec<_> =
        (0..300).map(|_| TcpStream::connect(&server.address).unwrap()).collect();
    assert_opens_files(&mut server.client());
    early.fill([3]);
    let replica = Server::lycosa().following(&[&server]).started();
    assert_eq!(ids(&converged(&[&server, &replica])), [1, 2, 3]);
    assert_closed(&mut oldest, "makes room for another");
}

#[test]
fn clients_who_fill_the_table_are_kept_out_of_the_reserve() {
    let server = with_few_descriptors();
    let log_in = |_| {
        let mut client = Client::connect(&server.address).unwrap();
        client.queue(AUTH, client.login_body("admin", PASSWORD));
        client.receive().unwrap().outcome().ok().map(|_| client)
    };
    let mut clients: Vec<_> = (0..300).map_while(log_in).collect();
    // A quarter of so small a limit is the reserve.
    assert!((100..192).contains(&clients.len()), "{}", clients.len());
    assert_closed(&mut Client::connect(&server.address).unwrap(), "ulimit -n");
    assert_opens_files(&mut clients[0]);
    server.operator().request(PING, json!({})).unwrap();
}

#[test]
fn silent_strangers_make_room_under_max_connections() {
    let server = Server::lycosa().with("max_connections", 10).with_space();
    let _strangers: Vec<_> =
        (0..30).map(|_| TcpStream::connect(&server.address).unwrap()).collect();
    server.client().fill([1]);
}

#[test]
fn a_stranger_has_a_deadline_which_spares_clients_peers_and_a_guest_with_rights() {
    let [closed, open] = [(); 2].map(|()| Server::lycosa().with_space());
    open.client().insert(312, json!([1, 0, "space", SPACE, 1])).unwrap();
    let mut client = closed.client();
    for server in [&open, &closed] {
        server.client().call("box.cfg", json!([{"login_timeout": 1}])).unwrap();
    }
    let [mut guest, mut peer] = [&open, &closed].map(|it| Client::connect(&it.address).unwrap());
    peer.request(VOTE, json!({})).unwrap();
    for _ in 0..2 {
        assert_closed(&mut Client::connect(&closed.address).unwrap(), "raise login_timeout");
    }
    assert_eq!(guest.tuples(SPACE).len(), 0);
    peer.request(VOTE, json!({})).unwrap();
    client.fill([1]);
}

#[test]
fn both_ends_of_a_link_have_keepalive() {
    let master = Server::lycosa().started();
    let replica = Server::lycosa().following(&[&master]).started();
    replica.wait_for_upstream(1, "follow");
    let address: SocketAddrV4 = master.address.parse().unwrap();
    let address =
        format!("{:08X}:{:04X}", u32::from_ne_bytes(address.ip().octets()), address.port());
    // The columns are the two ends, the state, the queues, and the timer: 2 is that of keepalive.
    for end in [1, 2] {
        wait_until("a keepalive timer", || {
            fs::read_to_string("/proc/net/tcp").unwrap().lines().any(|line| {
                let columns: Vec<_> = line.split_whitespace().collect();
                columns[end] == address && columns[3] == "01" && columns[5].starts_with("02:")
            })
        });
    }
}

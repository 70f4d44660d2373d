//! The programs in `examples/`, run as their comments say.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::support::server::{Program, unused_address};
use crate::support::*;

struct Example(Child, BufReader<ChildStdout>);

impl Example {
    fn start(name: &str, arguments: &[&str]) -> Self {
        let path = Path::new(env!("CARGO_BIN_EXE_lycosa")).with_file_name("examples").join(name);
        assert!(
            path.exists(),
            "run `cargo build --examples` first; `cargo test` alone does that too"
        );
        let mut child = Command::new(path)
            .args(arguments)
            .env("BOOKING_PASSWORD", "secret")
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Self(child, output)
    }

    fn line(&mut self) -> String {
        (&mut self.1).lines().next().expect("it has ended").unwrap()
    }
}

/// As `kill -9`.
impl Drop for Example {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

/// HTTP/1.0 has no chunks to decode.
fn send(address: &str, line: &str, header: &str, body: &str) -> std::io::Result<TcpStream> {
    let mut socket = TcpStream::connect(address)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    let len = body.len();
    let text = format!(
        "{line} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {len}\r\n{header}\r\n{body}"
    );
    socket.write_all(text.as_bytes()).map(|()| socket)
}

/// Returns the status, and the connection at the start of the body.
fn request(address: &str, line: &str, header: &str, body: &str) -> (u16, BufReader<TcpStream>) {
    let mut reply = BufReader::new(send(address, line, header, body).unwrap());
    let head: Vec<_> =
        (&mut reply).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    (head[0].split(' ').nth(1).unwrap().parse().unwrap(), reply)
}

fn fetch(address: &str, line: &str, body: &str) -> (u16, Json) {
    try_fetch(address, line, body).expect("it answers")
}

/// A browser's `EventSource`.
#[derive(Default)]
struct Browser {
    last_id: Option<String>,
    ids: Vec<u64>,
}

impl Browser {
    /// Reads events until it has seen `count` rows, or the connection breaks.
    fn listen(&mut self, address: &str, count: usize, mut on_event: impl FnMut(usize)) {
        let header =
            self.last_id.as_ref().map(|id| format!("Last-Event-ID: {id}\r\n")).unwrap_or_default();
        let (mut id, mut data) = (None, None);
        for line in request(address, "GET /changes", &header, "").1.lines().map_while(Result::ok) {
            match line.split_once(": ") {
                Some(("id", value)) => id = Some(value.to_owned()),
                Some(("data", value)) => data = Some(value.to_owned()),
                Some(("event", name)) => assert_eq!(name, "content"),
                _ if line.is_empty() => {
                    let changes: Vec<Json> =
                        data.take().map_or(Vec::new(), |data| serde_json::from_str(&data).unwrap());
                    self.ids
                        .extend(changes.iter().map(|change| change["new"]["id"].as_u64().unwrap()));
                    self.last_id = id.take().or(self.last_id.take());
                    if self.ids.len() >= count {
                        return;
                    }
                    on_event(self.ids.len());
                }
                _ => {}
            }
        }
    }
}

pub fn two_services_follow_one_master_and_a_restart_in_mid_stream_misses_no_change(
    program: Program,
) {
    const COUNT: u64 = 600;
    let (master, folder) = (Server::new(program).started(), tempfile::tempdir().unwrap());
    let [a, b] = &[unused_address(), unused_address()];
    let start = |address: &str| {
        Example::start(
            "service",
            &[&master.uri(), folder.path().join(address).to_str().unwrap(), address],
        )
    };
    let mut services = [a, b].map(|address| start(address));
    services.iter_mut().for_each(|service| assert_has(service.line(), "serving"));
    let put = |id: u64| {
        let spider = json!({"id": id, "genus": "Lycosa", "name": format!("wolf {id}")});
        assert_eq!(fetch(a, &format!("PUT /spiders/{id}"), &spider.to_string()).0, 200);
        assert_eq!(
            fetch(a, &format!("GET /spiders/{id}"), ""),
            (200, spider),
            "it reads its own write"
        );
    };
    (0..10).for_each(put);

    let ([_first, second], mut browser) = (services, Browser::default());
    let mut second = Some(second);
    thread::scope(|scope| {
        scope.spawn(|| (10..COUNT / 2).for_each(put));
        browser.listen(b, COUNT as usize, |seen| drop(second.take_if(|_| seen >= 100)));
    });
    (COUNT / 2..COUNT - 100).for_each(put);
    let mut second = start(b);
    second.line();
    thread::scope(|scope| {
        scope.spawn(|| (COUNT - 100..COUNT).for_each(put));
        browser.listen(b, COUNT as usize, drop);
    });
    assert_eq!(browser.ids, Vec::from_iter(0..COUNT));
    assert_eq!(fetch(b, "GET /genera/Lycosa", "").1.as_array().unwrap().len(), 100);
    assert_eq!(master.client().tuples(320).len(), 1);

    let mut follower = Example::start("follow", &[&master.uri(), "spiders"]);
    (0..COUNT).for_each(|id| assert_has(follower.line(), &format!("wolf {id}")));
    assert_eq!(fetch(b, "DELETE /spiders/7", "").1["name"], "wolf 7");
    assert_has(
        follower.line(),
        r#""operation": "delete", "key": [7], "old": [7, "Lycosa", "wolf 7"]"#,
    );
}

#[test]
fn with_lycosa_two_services_follow_one_master_and_a_restart_in_mid_stream_misses_no_change() {
    two_services_follow_one_master_and_a_restart_in_mid_stream_misses_no_change(Program::Lycosa);
}

/// Gives `None` if the instance is dead, or dies before it has answered.
fn try_fetch(address: &str, line: &str, body: &str) -> Option<(u16, Json)> {
    let (mut socket, mut text) = (send(address, line, "", body).ok()?, String::new());
    socket.read_to_string(&mut text).ok()?;
    let (head, body) = text.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.parse().unwrap_or_default()))
}

#[test]
fn the_booking_service_loses_and_doubles_no_booking_when_its_leader_is_killed() {
    const GUESTS: usize = 3;
    const NIGHTS: u32 = 110;
    let folder = tempfile::tempdir().unwrap();
    let [http, own] = [(); 2].map(|()| [(); 3].map(|()| unused_address()));
    let start = |at: usize| {
        let data_dir = folder.path().join(at.to_string());
        Example::start(
            "booking",
            &[data_dir.to_str().unwrap(), &http[at], &own[at], &own.join(",")],
        )
    };
    let mut instances = [0, 1, 2].map(start);
    instances.iter_mut().for_each(|instance| assert_has(instance.line(), "serving"));

    // All guests want every night. Each repeats a request at the next instance until it has a yes or a no.
    let (confirmed, is_let_through) = (Mutex::new(Vec::new()), AtomicBool::new(false));
    let guest = |guest: usize| {
        for night in 0..NIGHTS {
            if night == NIGHTS - 10 {
                wait_until("the kill", || is_let_through.load(Ordering::SeqCst));
            }
            let id = uuid::Uuid::from_u64_pair(guest as u64, night.into()).to_string();
            let date = chrono::NaiveDate::from_yo_opt(2027, 1 + night).unwrap();
            let body = json!({"room": "attic", "night": date, "price": "79.90"}).to_string();
            let mut addresses = http.iter().cycle().skip(guest + night as usize);
            let is_booked = wait_for("an answer", || {
                match try_fetch(addresses.next()?, &format!("PUT /bookings/{id}"), &body)? {
                    (503, _) => None,
                    (status @ (200 | 409), _) => Some(status == 200),
                    other => panic!("{other:?}"),
                }
            });
            confirmed.lock().unwrap().extend(is_booked.then_some((date, id)));
        }
    };
    let killed = thread::scope(|scope| {
        (0..GUESTS).for_each(|number| drop(scope.spawn(move || guest(number))));
        wait_until("some bookings", || confirmed.lock().unwrap().len() >= 30);
        let leader = wait_for("a leader", || {
            (0..3).find(|at| fetch(&http[*at], "GET /leader", "").1["is_here"] == true)
        });
        instances[leader].0.kill().unwrap();
        is_let_through.store(true, Ordering::SeqCst);
        leader
    });

    let mut confirmed = confirmed.into_inner().unwrap();
    confirmed.sort();
    assert!(
        confirmed.iter().map(|(date, _)| chrono::Datelike::ordinal0(date)).eq(0..NIGHTS),
        "{confirmed:?}"
    );
    instances[killed].0.wait().unwrap();
    instances[killed] = start(killed);
    instances[killed].line();
    for address in &http {
        wait_until("an instance to have every booking", || {
            let (mut ids, mut query) = (Vec::new(), String::new());
            loop {
                let page = fetch(address, &format!("GET /rooms/attic{query}"), "").1;
                let page =
                    page.as_array().unwrap().iter().map(|it| it["id"].as_str().unwrap().to_owned());
                let count = ids.len();
                ids.extend(page);
                match ids[count..].last() {
                    Some(last) => query = format!("?after={last}"),
                    None => return ids.iter().eq(confirmed.iter().map(|(_, id)| id)),
                }
            }
        });
    }
}

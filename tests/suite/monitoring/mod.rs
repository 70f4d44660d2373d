//! The HTTP routes, and the progress of long work.

mod browser;
mod page;
mod reports;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;

use actix_web::{App, web};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};

use crate::operations::{fail, lycosa_with, succeed};
use crate::support::cluster::Cluster;
use crate::support::proxy::Proxy;
use crate::support::server::{PASSWORD, Program, unused_address};
use crate::support::*;

const HOSTILE: &str = r#"<img src=x onerror=alert(1)>"} 1\n</script>"#;

/// The address of a node's HTTP listener.
pub struct Site(String);

impl Site {
    pub fn with(server: Server) -> (Server, Self) {
        let address = unused_address();
        (server.with("http_listen", address.clone()), Self(address))
    }

    fn request(&self, line: &str) -> (u16, String) {
        let (mut socket, mut reply) =
            (wait_for("the listener", || TcpStream::connect(&self.0).ok()), String::new());
        write!(socket, "{line} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n").unwrap();
        socket.read_to_string(&mut reply).unwrap();
        assert!(!reply.contains(PASSWORD), "{reply}");
        (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.into())
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        self.request(&format!("GET {path}"))
    }

    pub fn health(&self) -> [u16; 3] {
        ["live", "ready", "writable"].map(|check| self.get(&format!("/health/{check}")).0)
    }

    /// By name and labels, less the prefix.
    pub fn metrics(&self) -> BTreeMap<String, f64> {
        let text = self.get("/metrics").1;
        let samples =
            text.lines().filter_map(|line| line.strip_prefix("lycosa_")?.rsplit_once(' '));
        samples.map(|(name, value)| (name.into(), value.parse().unwrap())).collect()
    }
}

fn with_a_hostile_space() -> (Server, Site) {
    let (server, site) = Site::with(Server::lycosa().with("instance_name", "one"));
    let server = server.started();
    succeed(&["create-space", &server.uri(), HOSTILE, "id:unsigned"]);
    (server, site)
}

#[test]
fn the_health_checks_tell_loading_from_orphan_from_replica_from_master_from_stranded() {
    let mut master = Server::lycosa();
    let (mut replica, site) = Site::with(Server::lycosa().following(&[&master]));
    replica.spawn();
    assert_eq!(site.health(), [200, 503, 503]);
    assert_has(site.get("/health/ready").1, "loading: ");
    assert_eq!((site.metrics()["ready"], site.get("/status.json").0), (0.0, 200));
    master = master.with_space();
    wait_until("a writable replica", || site.health() == [200; 3]);
    replica.configure("read_only", true);
    master.kill();
    replica.wait_for_upstream(1, "disconnected");
    assert_eq!(site.health(), [200, 200, 503]);
    replica.restart();
    assert_eq!(site.health(), [200, 503, 503]);

    master.start();
    replica.configure("read_only", false);
    replica.wait_until_writable();
    [&replica, &master].iter().for_each(|server| server.client().fill([1]));
    replica.wait_for_upstream(1, "stopped");
    replica.configure("read_only", true);
    assert_eq!(site.health(), [200, 503, 503]);
    let report = wait_for("the conflict", || {
        Some(site.get("/status.json").1).filter(|report| report.contains("Duplicate key"))
    });
    assert!(
        replica.link(1).to_string().contains("row 1")
            && !(report + &site.get("/health/ready").1).contains("row 1")
    );
    assert_eq!([site.request("HEAD /health/live").0, site.request("POST /metrics").0], [200, 405]);
    assert_eq!(site.get("/healthz").0, 404);
    assert_has(site.get("/healthz").1, "/health/ready");
}

#[test]
fn the_metrics_count_what_has_happened_and_have_no_lag_for_a_dead_link() {
    let (master, at_master) = Site::with(Server::lycosa());
    let (master, (replica, at_replica)) = (master.with_space(), Site::with(Server::lycosa()));
    let proxy = Proxy::to(&master);
    let replica = replica.with("replication", proxy.uri()).started();
    let before = at_master.metrics();
    let mut client = master.client();
    (0..7).for_each(|id| _ = client.insert(SPACE, json!([id])).unwrap());
    client.delete(SPACE, json!([0])).unwrap();
    master.snapshot();
    let (follower, peer) =
        (r#"{member="2",name=""}"#, proxy.uri().replace(&format!(":{PASSWORD}"), ""));
    let after = wait_for("the acknowledgement", || {
        Some(at_master.metrics())
            .filter(|all| all.get(&format!("downstream_lag_rows{follower}")) == Some(&0.0))
    });
    for (name, growth) in [
        (r#"requests_total{kind="insert"}"#, 7.0),
        (r#"requests_total{kind="delete"}"#, 1.0),
        (r#"space_tuples{space="s512"}"#, 6.0),
        (r#"lsn{origin="1"}"#, 8.0),
        ("wal_write_seconds_count", 8.0),
        (r#"wal_write_seconds_bucket{le="+Inf"}"#, 8.0),
        ("checkpoints_total", 1.0),
    ] {
        assert_eq!(after[name] - before[name], growth, "{name}");
    }
    wait_until("one open connection", || at_master.metrics()["connections"] == 1.0);
    drop(client);

    let link = |site: &Site, direction: &str, labels: &str| {
        let all = site.metrics();
        (
            all[&format!("{direction}_up{labels}")],
            all.contains_key(&format!("{direction}_lag_seconds{labels}")),
        )
    };
    let links = || {
        [
            link(&at_master, "downstream", follower),
            link(&at_replica, "upstream", &format!("{{peer=\"{peer}\"}}")),
        ]
    };
    wait_until("a working link", || links() == [(1.0, true); 2]);
    proxy.cut();
    wait_until("a dead link", || links() == [(0.0, false); 2]);
    drop(replica);
}

#[test]
fn the_metrics_count_failed_requests_and_time_every_reply() {
    let (server, site) = Site::with(Server::lycosa());
    let server = server.with_space();
    let (mut client, before) = (server.client(), site.metrics());
    client.insert(SPACE, json!([1])).unwrap();
    // These are answered after a commit, at once, by a fiber and by another actor.
    client.insert(SPACE, json!([1])).unwrap_err();
    client.call("no_such_function", json!([])).unwrap_err();
    client.try_eval("require('fiber').sleep(0.2) error('late')").unwrap_err();
    client.call("box.cfg", json!([{"no_such_option": 1}])).unwrap_err();
    let after = site.metrics();
    let growth = |name: &str| after[name] - before[name];
    assert_eq!([growth("request_failures_total"), growth("request_seconds_count")], [4.0, 5.0]);
    assert!(growth("request_seconds_sum") >= 0.2);
    assert!(growth(r#"request_seconds_bucket{le="0.16384"}"#) < 5.0);
}

#[test]
fn a_router_shows_its_alerts_and_is_ready_while_it_reaches_any_storage() {
    let mut cluster = Cluster::of(&[1, 1], 10);
    (0..2).for_each(|set| cluster.start_set(set));
    let (mut router, site) =
        Site::with(Server::new(Program::Router).with("failover_interval", 0.1));
    Cluster::give(&cluster.config(), &mut router);
    let router = router.started();
    let status = ["status", &router.uri()];
    let wait_for_status =
        |text: &str| wait_until(text, || lycosa_with(&status, "").1.contains(text));
    fail(&status, 1, "a new cluster needs `lycosa shards --bootstrap`");
    succeed(&["shards", &router.uri(), "--bootstrap"]);
    wait_for_status("No problems");
    fail(&["checkpoint", &router.uri()], 1, "no files");
    assert_has(succeed(&status), " router ");
    let metrics = site.metrics();
    assert_eq!(
        (metrics["sharding_alerts"], metrics[r#"sharding_buckets{state="available_rw"}"#]),
        (0.0, 10.0)
    );

    cluster.node_mut((0, 0)).kill();
    wait_for_status("no active replicas in replicaset");
    wait_until("the page to say so", || {
        site.get("/status.json").1.contains("has no master that answers")
    });
    assert_eq!(site.get("/health/ready").0, 200);
    cluster.node_mut((1, 0)).kill();
    wait_until("an unready router", || {
        site.get("/health/ready").1.starts_with("it reaches no storage")
    });
    let metrics = site.metrics();
    assert_eq!(
        (metrics["ready"], metrics[r#"sharding_buckets{state="unreachable"}"#]),
        (0.0, 10.0)
    );
}

#[test]
fn a_storage_shows_why_a_bucket_cannot_move_but_over_http_no_tuple() {
    let mut cluster = Cluster::of(&[1, 1], 10);
    let address = unused_address();
    cluster.node_mut((0, 0)).set("http_listen", address.clone());
    let (mut cluster, site) = (cluster.bootstrapped(), Site(address));
    let status = ["status", &cluster.node((0, 0)).uri()];
    wait_until("no problem", || lycosa_with(&status, "").0 == 0);
    assert_eq!(site.metrics()[r#"sharding_buckets{state="active"}"#], 5.0);

    // The receiver has a tuple with the same key.
    for bucket in 1..=5 {
        let key = 7_654_320 + bucket;
        cluster.write((0, 0), bucket, key).unwrap();
        cluster.write((1, 0), 7, key).unwrap();
    }
    cluster.sets[0].options["weight"] = 0.into();
    cluster.options["rebalancer_mode"] = "auto".into();
    cluster.configure_all();
    wait_until("the alert", || lycosa_with(&status, "").1.contains("765432"));
    let page = wait_for("the page's alert", || {
        Some(site.get("/status.json").1).filter(|page| page.contains("cannot send bucket"))
    });
    assert!(!page.contains("765432"), "{page}");
    assert_has(page, "give one of the two another key or delete it");
}

#[test]
fn the_manual_lists_every_metric() {
    let (_server, site) = with_a_hostile_space();
    let (manual, text) = (include_str!("../../../docs/monitoring.md"), site.get("/metrics").1);
    let families = Vec::from_iter(
        text.lines().filter_map(|line| line.strip_prefix("# TYPE lycosa_")?.split_once(' ')),
    );
    assert!(families.len() > 20, "{text}");
    for (name, kind) in families {
        assert_has(manual, &format!("`{name}{}`", if kind == "counter" { "_total" } else { "" }));
    }
}

#[test]
#[ignore = "needs Python with the package prometheus-client"]
fn prometheus_reads_the_metrics_and_a_spaces_name_stays_text() {
    let (server, site) = with_a_hostile_space();
    let file = server.data_dir().with_file_name("metrics");
    fs::write(&file, site.get("/metrics").1).unwrap();
    assert_eq!(
        run_python("metrics.py", &[file.to_str().unwrap()]).parse::<Json>().unwrap(),
        json!([HOSTILE])
    );
}

#[actix_web::test]
async fn a_host_mounts_the_routes_beside_its_own_and_an_embedded_listener_ends_with_its_node() {
    let node =
        lycosa::Node::builder().in_memory().option("http_listen", "127.0.0.1:0").start().unwrap();
    let (db, own) = (node.handle(), Site(node.http_address().unwrap().to_string()));
    db.writable().await.unwrap();
    let app = actix_web::test::init_service(
        App::new().service(db.http_scope("/db/")).route("/", web::get().to(async || "the host's")),
    )
    .await;
    let get = async |path| {
        actix_web::test::call_service(
            &app,
            actix_web::test::TestRequest::with_uri(path).to_request(),
        )
        .await
    };
    for (path, part) in [
        ("/", "the host's"),
        ("/db", "<main"),
        ("/db/", "<main"),
        ("/db/metrics", "lycosa_ready 1"),
        ("/db/status.json", "\"master\""),
    ] {
        assert_has(
            String::from_utf8_lossy(&actix_web::test::read_body(get(path).await).await),
            part,
        );
    }
    assert_eq!(own.health(), [200; 3]);
    node.stop().await.unwrap();
    for path in ["/db/health/live", "/db/health/ready", "/db/metrics"] {
        assert_eq!(get(path).await.status(), 503);
    }
    assert!(TcpStream::connect(&own.0).is_err());
}

#[test]
fn long_work_logs_its_progress_and_on_a_terminal_draws_a_bar_instead() {
    let mut master = Server::lycosa().with_space();
    let (file, mut random) =
        (master.data_dir().with_file_name("lines"), fastrand::Rng::with_seed(1));
    let mut line = |id| {
        format!("[{id}, \"{}\"]\n", String::from_iter((0..128).map(|_| random.alphanumeric())))
    };
    fs::write(&file, String::from_iter((0..120_000).map(&mut line))).unwrap();
    assert_has(
        succeed(&["import", &master.uri(), file.to_str().unwrap(), "--space", "s512"]),
        "importing: ",
    );
    master.restart();
    assert_has(master.log(), "replaying the xlogs: ");
    let mut replica = Server::lycosa().following(&[&master]).started();
    assert_has(replica.log().split_once("fetching the data: ").unwrap().1, "% of 120");
    replica.restart();
    assert_has(replica.log(), "loading the snapshot: ");

    replica.stop();
    let terminal = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    unlockpt(&terminal).unwrap();
    let screen = File::options()
        .write(true)
        .open(ptsname(&terminal, Vec::new()).unwrap().to_str().unwrap())
        .unwrap();
    let mut node = replica.command().env("TERM", "xterm").stderr(screen).spawn().unwrap();
    let (mut terminal, mut shown, mut chunk) = (File::from(terminal), String::new(), [0; 4096]);
    while !shown.contains("ready in")
        && let Ok(len @ 1..) = terminal.read(&mut chunk)
    {
        shown += &String::from_utf8_lossy(&chunk[..len]);
    }
    node.kill().and_then(|()| node.wait()).unwrap();
    assert!(
        shown.contains("ready in") && shown.contains('░') && !shown.contains("% of"),
        "{shown}"
    );
}

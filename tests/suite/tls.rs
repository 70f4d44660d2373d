//! TLS for clients and peers, and passwords in files.

use std::fs;
use std::net::TcpStream;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, date_time_ymd};
use tempfile::TempDir;

use crate::operations::{fail, lycosa_with, succeed};
use crate::support::server::{PASSWORD, unused_address};
use crate::support::shell::{Shell, blocks};
use crate::support::*;

/// With a certificate `node` for the name `db`.
struct Authority {
    folder: TempDir,
    issuer: CertifiedIssuer<'static, KeyPair>,
}

impl Authority {
    fn new() -> Self {
        let mut own = CertificateParams::default();
        own.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        own.distinguished_name.push(rcgen::DnType::CommonName, "an authority");
        let issuer = CertifiedIssuer::self_signed(own, KeyPair::generate().unwrap()).unwrap();
        let authority = Self { folder: tempfile::tempdir().unwrap(), issuer };
        fs::write(authority.file("ca.pem"), authority.issuer.pem()).unwrap();
        authority.issue("db", 4000);
        authority
    }

    fn file(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    fn issue(&self, name: &str, expiry: i32) {
        let (key, mut certificate) =
            (KeyPair::generate().unwrap(), CertificateParams::new([name.into()]).unwrap());
        certificate.not_after = date_time_ymd(expiry, 1, 1);
        for (file, text) in [
            ("node.pem", certificate.signed_by(&key, &self.issuer).unwrap().pem()),
            ("node.key", key.serialize_pem()),
        ] {
            fs::write(self.file("new"), text).unwrap();
            fs::rename(self.file("new"), self.file(file)).unwrap();
        }
    }

    fn identity(&self) -> String {
        format!("&ssl_cert_file={}&ssl_key_file={}", self.file("node.pem"), self.file("node.key"))
    }

    fn trust(&self) -> String {
        format!("?transport=ssl&ssl_server_name=db&ssl_ca_file={}", self.file("ca.pem"))
    }

    fn mutual(&self) -> String {
        self.trust() + &self.identity()
    }
}

/// Its usual address stays plain. Returns the other too.
fn listening(parameters: &str) -> (Server, String) {
    let (server, address) = (Server::lycosa(), unused_address());
    let listen = json!([server.address, format!("{address}{parameters}")]);
    (server.with("listen", listen), address)
}

fn uri(address: &str, parameters: &str) -> String {
    format!("admin:{PASSWORD}@{address}{parameters}")
}

#[test]
fn a_replica_joins_and_follows_over_tls() {
    let authority = Authority::new();
    let (master, address) = listening(&authority.mutual());
    let (mut master, secure) = (master.with_space(), uri(&address, &authority.mutual()));
    master.client().fill(0..20_000);
    let replica = Server::lycosa().with("replication", secure.clone()).started();
    master.client().fill(20_000..40_000);
    assert_eq!(converged(&[&master, &replica]).len(), 40_000);
    master.restart();
    master.client().fill([40_000]);
    assert_eq!(converged(&[&master, &replica]).len(), 40_001);
    succeed(&["diff", &secure, &replica.uri()]);
}

#[test]
fn replies_and_requests_far_larger_than_the_sockets_buffers_arrive_whole() {
    let authority = Authority::new();
    let (server, address) = listening(&format!("?transport=ssl{}", authority.identity()));
    let (_server, node) = (server.with_space(), uri(&address, &authority.trust()));
    let lines =
        String::from_iter((0..40).map(|id| format!("[{id}, \"{}\"]\n", "x".repeat(500_000 + id))));
    // On a busy machine, lines of progress follow.
    let (status, said) = lycosa_with(&["import", &node, "--space", "s512"], &lines);
    assert_eq!((status, said.lines().next()), (0, Some("imported 40 tuples")));
    assert!(succeed(&["select", &node, "s512"]) == lines);
    assert_has(succeed(&["bench", &node, "--rows", "2000", "--requests", "5000"]), "replace");
}

#[test]
fn each_wrong_certificate_is_refused_with_its_remedy_and_a_renewed_one_needs_no_restart() {
    let (authority, stranger) = (Authority::new(), Authority::new());
    let (server, address) = listening(&authority.mutual());
    let server = server.started();
    // One that never starts its handshake holds nobody up.
    let _silent = TcpStream::connect(&address).unwrap();
    let refused = |parameters: String, complaint| {
        fail(&["checkpoint", &uri(&address, &parameters)], 1, complaint)
    };
    refused(authority.trust(), "the client needs an ssl_cert_file");
    server.wait_for_log("refused a connection");
    refused(authority.trust() + &stranger.identity(), "refuses this one's certificate");
    refused(stranger.trust() + &authority.identity(), "into ssl_ca_file");
    refused(format!("?transport=ssl{}", authority.identity()), "into ssl_ca_file");
    refused(authority.mutual() + "&ssl_server_name=other", "use a name from its subjectAltName");
    fail(&["checkpoint", &uri(&server.address, &authority.mutual())], 1, "does not use TLS");
    succeed(&["checkpoint", &uri(&address, &authority.mutual())]);

    authority.issue("db", 2001);
    refused(authority.mutual(), "renew it");
    authority.issue("db", 4000);
    succeed(&["checkpoint", &uri(&address, &authority.mutual())]);
    fs::write(authority.file("node.key"), "half written").unwrap();
    refused(authority.trust(), "the client needs an ssl_cert_file");
    server.wait_for_log("the old ones stay in use");
}

#[test]
fn a_plain_link_to_a_tls_address_says_what_it_may_lack() {
    let authority = Authority::new();
    let (master, address) = listening(&authority.mutual());
    let (_master, mut replica) =
        (master.started(), Server::lycosa().with("replication", uri(&address, "")));
    replica.set("replication_timeout", 0.05);
    replica.spawn();
    replica.wait_for_log("add ?transport=ssl");
}

#[test]
fn a_node_does_not_start_with_files_that_it_cannot_use() {
    let (authority, stranger) = (Authority::new(), Authority::new());
    let with = |cert: String, key: String| {
        format!("?transport=ssl&ssl_cert_file={cert}&ssl_key_file={key}")
    };
    let [cert, key] = ["node.pem", "node.key"].map(|name| authority.file(name));
    for (parameters, complaint) in [
        ("?transport=ssl".into(), "takes an ssl_cert_file"),
        (with(cert.clone(), stranger.file("node.key")), "is not the key of"),
        (with(key.clone(), cert.clone()), "must have certificates in PEM"),
        (with(cert.clone(), cert), "must have a private key"),
        (with("/dev/zero".into(), key.clone()), "a regular file"),
        (with(authority.file("absent"), key), "cannot read the ssl_cert_file"),
    ] {
        assert_has(listening(&parameters).0.fail_to_start(), complaint);
    }
    fail(
        &["run", "--replication", "bob@3301?password_file=/absent"],
        2,
        "cannot read the password_file /absent",
    );
}

#[test]
fn passwords_come_from_files_and_a_corrected_one_needs_no_restart() {
    let folder = tempfile::tempdir().unwrap();
    let [first, copy] =
        ["first", "a@copy"].map(|name| folder.path().join(name).display().to_string());
    fs::write(&first, format!("\u{feff}{PASSWORD}\r\n")).unwrap();
    fs::write(&copy, "stale").unwrap();
    let mut master = Server::lycosa().with("admin_password_file", first);
    let mut command = master.command();
    command.env_remove("LYCOSA_ADMIN_PASSWORD");
    master.spawn_with(command);
    master.wait_until_loaded();

    let mut replica = Server::lycosa()
        .with("replication", format!("admin@{}?password_file={copy}", master.address));
    replica.spawn();
    replica.wait_for_log("needs the user and password");
    fs::write(&copy, PASSWORD).unwrap();
    replica.wait_until_loaded();
    let table =
        json!({"uri": format!("admin@{}", master.address), "params": {"password_file": copy}});
    replica.configure("replication", table);
    replica.wait_for_upstream(1, "follow");
    assert!(!(master.log() + &replica.log()).contains(PASSWORD));
}

#[test]
#[ignore = "needs Python with the package tarantool"]
fn the_python_client_connects_with_a_certificate() {
    let authority = Authority::new();
    let (server, address) = listening(&authority.mutual());
    authority.issue(address.split_once(':').unwrap().0, 4000);
    let (server, [ca, cert, key]) =
        (server.with_space(), ["ca.pem", "node.pem", "node.key"].map(|name| authority.file(name)));
    run_python("tls.py", &[PASSWORD, &address, &ca, &cert, &key]);
    assert_eq!(ids(&server.tuples()), [1]);
}

#[test]
#[ignore = "needs openssl"]
fn the_manual_sets_up_a_replica_set_with_tls() {
    let addresses = [unused_address(), unused_address()];
    let host = format!("IP:{}", addresses[0].split_once(':').unwrap().0);
    let script = blocks(include_str!("../../docs/security.md"), "sh").concat();
    assert_has(
        Shell::new(3301, addresses).replacing("IP:127.0.0.1", &host).run(&script),
        "1 follow",
    );
}

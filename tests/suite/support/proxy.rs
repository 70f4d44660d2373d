//! A proxy that can hold back what a server sends, lose its connections, or cut them.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, RwLock, RwLockWriteGuard, Weak};
use std::thread;

use super::Server;
use super::server::PASSWORD;

pub struct Proxy {
    pub address: String,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    gate: RwLock<()>,
    is_cut: AtomicBool,
    pairs: Mutex<Vec<Weak<Pair>>>,
}

struct Pair {
    client: TcpStream,
    server: TcpStream,
    is_lost: AtomicBool,
}

impl Proxy {
    pub fn to(server: &Server) -> Self {
        Self::to_address(&server.address)
    }

    pub fn to_address(server: &str) -> Self {
        let (listener, server) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.to_owned());
        let proxy =
            Self { address: listener.local_addr().unwrap().to_string(), shared: Arc::default() };
        let shared = Arc::downgrade(&proxy.shared);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(shared) = shared.upgrade() else { return };
                let server = (!shared.is_cut.load(Ordering::SeqCst))
                    .then(|| TcpStream::connect(&server).ok());
                let Some(server) = server.flatten() else { continue };
                let pair = Arc::new(Pair { client, server, is_lost: false.into() });
                let mut pairs = shared.pairs.lock().unwrap();
                pairs.retain(|pair| pair.strong_count() > 0);
                pairs.push(Arc::downgrade(&pair));
                let (other, shared) = (pair.clone(), shared.clone());
                thread::spawn(move || {
                    other.forward(&other.client, &other.server, &RwLock::default())
                });
                thread::spawn(move || pair.forward(&pair.server, &pair.client, &shared.gate));
            }
        });
        proxy
    }

    pub fn uri(&self) -> String {
        format!("admin:{PASSWORD}@{}", self.address)
    }

    /// Nothing from the server gets through until the guard is dropped, and nothing is lost.
    pub fn hold(&self) -> RwLockWriteGuard<'_, ()> {
        self.shared.gate.write().unwrap()
    }

    /// The present connections carry nothing more, and neither end is told.
    pub fn lose_connections(&self) {
        self.pairs().iter().for_each(|pair| pair.is_lost.store(true, Ordering::SeqCst));
    }

    /// Closes the present connections, and each new one until it is mended.
    pub fn cut(&self) {
        self.shared.is_cut.store(true, Ordering::SeqCst);
        for pair in self.pairs() {
            [&pair.client, &pair.server].iter().for_each(|end| _ = end.shutdown(Shutdown::Both));
        }
    }

    pub fn mend(&self) {
        self.shared.is_cut.store(false, Ordering::SeqCst);
    }

    fn pairs(&self) -> Vec<Arc<Pair>> {
        self.shared.pairs.lock().unwrap().iter().filter_map(Weak::upgrade).collect()
    }
}

impl Pair {
    /// It reads on after a failed write: unread bytes would make the close a reset, which drops what was held back.
    fn forward(&self, mut from: &TcpStream, mut to: &TcpStream, gate: &RwLock<()>) {
        let (mut buffer, is_alive) = ([0; 16 << 10], || !self.is_lost.load(Ordering::SeqCst));
        _ = to.set_nodelay(true);
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            drop(gate.read());
            is_alive().then(|| to.write_all(&buffer[..len]));
        }
        is_alive().then(|| to.shutdown(Shutdown::Write));
    }
}

//! A proxy that can hold back what a server sends, lose its connections, or cut them.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, RwLock, RwLockWriteGuard, Weak};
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
    traps: Mutex<Vec<Weak<Trap>>>,
    pairs: Mutex<Vec<Weak<Pair>>>,
}

struct Pair {
    client: TcpStream,
    server: TcpStream,
    is_lost: AtomicBool,
}

/// Holds back whatever a client sends that has some bytes in it, and all that follows on its connection.
pub struct Trap {
    bait: Vec<u8>,
    /// Each with its server's address.
    caught: Mutex<Vec<(String, Vec<u8>)>>,
    opened: OnceLock<()>,
}

impl Trap {
    pub fn new(bait: &[u8]) -> Arc<Self> {
        Self { bait: bait.to_vec(), caught: Mutex::default(), opened: OnceLock::new() }.into()
    }

    #[track_caller]
    pub fn first_catch(&self) -> (String, Vec<u8>) {
        let what = format!("a request with {:?}", String::from_utf8_lossy(&self.bait));
        super::wait_for(&what, || self.caught.lock().unwrap().first().cloned())
    }

    /// For good.
    pub fn open(&self) {
        _ = self.opened.set(());
    }
}

pub fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

impl Shared {
    fn spring(&self, bytes: &[u8], pair: &Pair) {
        let traps: Vec<_> = self.traps.lock().unwrap().iter().filter_map(Weak::upgrade).collect();
        for trap in
            traps.iter().filter(|trap| trap.opened.get().is_none() && contains(bytes, &trap.bait))
        {
            let Ok(server) = pair.server.peer_addr() else { return };
            trap.caught.lock().unwrap().push((server.to_string(), bytes.to_vec()));
            trap.opened.wait();
        }
    }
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
                let (other, (up, down)) = (pair.clone(), (shared.clone(), shared.clone()));
                thread::spawn(move || {
                    other.forward(&other.client, &other.server, |bytes| up.spring(bytes, &other))
                });
                thread::spawn(move || {
                    pair.forward(&pair.server, &pair.client, |_| drop(down.gate.read()))
                });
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

    pub fn arm(&self, trap: &Arc<Trap>) {
        self.shared.traps.lock().unwrap().push(Arc::downgrade(trap));
    }

    fn pairs(&self) -> Vec<Arc<Pair>> {
        self.shared.pairs.lock().unwrap().iter().filter_map(Weak::upgrade).collect()
    }
}

impl Pair {
    /// It reads on after a failed write: unread bytes would make the close a reset, which drops what was held back.
    fn forward(&self, mut from: &TcpStream, mut to: &TcpStream, pass: impl Fn(&[u8])) {
        let (mut buffer, is_alive) = (vec![0; 256 << 10], || !self.is_lost.load(Ordering::SeqCst));
        _ = to.set_nodelay(true);
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            pass(&buffer[..len]);
            is_alive().then(|| to.write_all(&buffer[..len]));
        }
        is_alive().then(|| to.shutdown(Shutdown::Write));
    }
}

//! A proxy that can hold back what a server sends, as a slow network or a busy reader would.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, RwLock, RwLockWriteGuard};
use std::thread;

/// More than a test's replica makes. It ends the proxy's thread in any case.
const MAX_CONNECTIONS: usize = 1000;

pub struct Proxy {
    pub address: String,
    gate: Arc<RwLock<()>>,
}

impl Proxy {
    pub fn to(server: &str) -> Self {
        let (listener, server) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.to_owned());
        let proxy =
            Self { address: listener.local_addr().unwrap().to_string(), gate: Arc::default() };
        let gate = proxy.gate.clone();
        thread::spawn(move || {
            for client in listener.incoming().take(MAX_CONNECTIONS).flatten() {
                let Ok(server) = TcpStream::connect(&server) else { continue };
                let (mut requests, mut to_server) =
                    (client.try_clone().unwrap(), server.try_clone().unwrap());
                thread::spawn(move || {
                    _ = io::copy(&mut requests, &mut to_server);
                    // Unread bytes would make the close a reset, which drops what was held back.
                    _ = to_server.shutdown(Shutdown::Write);
                    io::copy(&mut requests, &mut io::sink())
                });
                let gate = gate.clone();
                thread::spawn(move || forward(server, client, &gate));
            }
        });
        proxy
    }

    /// Nothing from the server gets through until the guard is dropped, and nothing is lost.
    pub fn hold(&self) -> RwLockWriteGuard<'_, ()> {
        self.gate.write().unwrap()
    }
}

fn forward(mut server: TcpStream, mut client: TcpStream, gate: &RwLock<()>) -> io::Result<()> {
    let mut buffer = [0; 4096];
    while let Ok(len @ 1..) = server.read(&mut buffer) {
        drop(gate.read());
        client.write_all(&buffer[..len])?;
    }
    client.shutdown(Shutdown::Write)
}

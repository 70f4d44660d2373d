//! A build without the feature `http`, which refuses the option `http_listen`.

use std::io;
use std::net::TcpListener;

use super::Handle;

pub struct HttpListener;

impl HttpListener {
    pub fn new(_: Handle) -> Self {
        Self
    }

    pub fn serve(&mut self, _: TcpListener) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub async fn stop(self) {}
}

//! Two masters whose links can be cut.

use super::proxy::Proxy;
use super::{Json, Server, converged};

pub struct Sites {
    pub a: Server,
    pub b: Server,
    wires: [Proxy; 2],
}

impl Sites {
    /// Both are started, with an empty [`SPACE`](super::SPACE). Either takes writes after a restart without the other.
    pub fn new(a: Server, b: Server) -> Self {
        let alone = |server: Server| {
            server.with("replication_connect_quorum", 0).with("replication_connect_timeout", 0.1)
        };
        let mut a = alone(a).with_space();
        let wires = [Proxy::to(&a), Proxy::to(&b)];
        let b = alone(b).with("replication", wires[0].uri()).started();
        converged(&[&a, &b]);
        a.configure("replication", wires[1].uri());
        let sites = Self { a, b, wires };
        sites.wait_until_linked();
        sites
    }

    pub fn of_lycosa(options: impl Fn(Server) -> Server) -> Self {
        Self::new(options(Server::lycosa()), options(Server::lycosa()))
    }

    /// Cuts them apart once they are level.
    #[track_caller]
    pub fn cut(&self) {
        converged(&[&self.a, &self.b]);
        self.wires.iter().for_each(Proxy::cut);
    }

    pub fn mend(&self) {
        self.wires.iter().for_each(Proxy::mend);
    }

    /// Mends the links, checks that the two come to hold the same rows, and returns those.
    #[track_caller]
    pub fn heal(&self) -> Json {
        self.mend();
        self.wait_until_linked();
        converged(&[&self.a, &self.b]).into()
    }

    #[track_caller]
    pub fn wait_until_linked(&self) {
        self.a.wait_for_upstream(2, "follow");
        self.b.wait_for_upstream(1, "follow");
        [&self.a, &self.b].into_iter().for_each(Server::wait_until_writable);
    }
}

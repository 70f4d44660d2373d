//! What the options mean for clients' connections.

use super::Config;

pub const MAX_IO_THREADS: usize = 31;
/// With fewer cores, waking a further thread for each batch costs more than it gains.
const MIN_CORES_FOR_IO_THREADS: usize = 4;
/// The Store and the WalWriter keep one each.
const RESERVED_CORES: usize = 2;

/// The options that a session needs for each batch.
#[derive(Clone, Copy)]
pub struct SessionOptions {
    pub memtx_max_tuple_size: usize,
    pub net_msg_max: usize,
    pub readahead: usize,
    /// The node has the cluster's spaces without their tuples.
    pub only_routes: bool,
}

impl SessionOptions {
    pub fn of(config: &Config) -> Self {
        let Config { memtx_max_tuple_size, net_msg_max, readahead, only_routes, .. } = *config;
        Self { memtx_max_tuple_size, net_msg_max, readahead, only_routes }
    }
}

impl Config {
    pub(crate) fn io_threads_on(&self, cores: usize) -> usize {
        self.io_threads.unwrap_or(match cores {
            ..MIN_CORES_FOR_IO_THREADS => 0,
            _ => (cores - RESERVED_CORES).min(MAX_IO_THREADS),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_machine_gets_no_io_threads_unless_they_are_asked_for() {
        let mut config = Config::default();
        assert_eq!(
            [1, 2, 3, 4, 32, 128].map(|cores| config.io_threads_on(cores)),
            [0, 0, 0, 2, 30, 31]
        );
        config.io_threads = Some(3);
        assert_eq!([1, 32].map(|cores| config.io_threads_on(cores)), [3, 3]);
    }
}

//! The options of Tarantool's `box.cfg` that lycosa does not have.

/// Each group with what to do instead. A name that ends in `_` stands for all that start so.
const GROUPS: &[(&[&str], &str)] = &[
    (&["work_dir", "wal_dir", "memtx_dir", "snap_dir"], "all files are in data_dir"),
    (&["vinyl_"], "all data is in memory"),
    (&["sql_"], "there is no SQL"),
    (&["log", "log_nonblock", "log_modules"], "the log goes to standard error"),
    (
        &["background", "pid_file", "username", "custom_proc_title", "coredump", "strip_core"],
        "that is for systemd or the like",
    ),
    (
        &["bootstrap_strategy", "bootstrap_leader"],
        "new nodes with one replication list choose their founder themselves",
    ),
    (&["memtx_use_mvcc_engine", "txn_isolation"], "transactions are always serializable"),
    (&["replicaset_name", "cluster_name"], "a node keeps the names that its data has"),
    (&["rows_per_wal"], "use wal_max_size"),
    (&["auth_type"], "logins are always chap-sha1"),
    (&["feedback_", "metrics", "flightrec_", "audit_"], "lycosa has no such feature"),
    (
        &[
            "io_collect_interval",
            "iproto_threads",
            "memtx_allocator",
            "memtx_min_tuple_size",
            "memtx_sort_threads",
            "replication_threads",
            "slab_alloc_",
            "snap_io_rate_limit",
            "too_long_threshold",
            "wal_dir_rescan_delay",
            "worker_pool_threads",
        ],
        "it tunes a part that lycosa does not have",
    ),
];

pub fn reason(name: &str) -> Option<&'static str> {
    let is_it =
        |known: &&str| if known.ends_with('_') { name.starts_with(known) } else { name == *known };
    GROUPS.iter().find(|(names, _)| names.iter().any(is_it)).map(|(_, reason)| *reason)
}

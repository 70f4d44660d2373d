//! What a pasted `box.cfg` has that lycosa does not: some options, and Lua's syntax.

use itertools::Itertools;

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
    (&["cluster_name"], "a node keeps the name that its data has"),
    (&["rows_per_wal"], "use wal_max_size"),
    (&["iproto_threads"], "lycosa chooses their number by the cores, or takes it from io_threads"),
    (&["auth_type"], "logins are always chap-sha1"),
    (
        &[
            "feedback_",
            "metrics",
            "flightrec_",
            "audit_",
            "password_",
            "auth_",
            "disable_guest",
            "secure_erasing",
            "wal_ext",
        ],
        "lycosa has no such feature",
    ),
    (
        &[
            "io_collect_interval",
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

/// Names the options of this kind that a text sets, apart from `told`, so that one start finds them all.
pub fn others_in(text: &str, told: &str) -> String {
    let names = text.lines().filter(|line| !line.trim_start().starts_with(['#', '-']));
    let names = names
        .flat_map(|line| line.split([',', '{']))
        .filter_map(|entry| Some(entry.split_once('=')?.0.trim()));
    let is_word = |name: &&str| name.chars().all(|c| c.is_ascii_lowercase() || c == '_');
    let names = names
        .filter(is_word)
        .filter(|name| *name != told && reason(name).is_some())
        .unique()
        .join(", ");
    if names.is_empty() {
        names
    } else {
        format!(". Remove these options of Tarantool's, which do not apply here: {names}")
    }
}

/// What to do about a `line` that is not TOML.
pub fn syntax_remedy(line: &str) -> &'static str {
    let value = line.split_once('=').map_or("", |(_, value)| value.trim());
    match () {
        () if line.contains("box.cfg") => {
            "this is Lua, and the file is TOML: leave out box.cfg{ and }, write one option a line with no comma after it, and lists in [ ]"
        }
        () if line.trim_start().starts_with("--") => "a comment starts with #",
        () if value.starts_with('{') && !value.contains('=') => "write a list in [ ]",
        () if value.ends_with([',', ';']) => {
            "leave out the comma or semicolon at the end of the line"
        }
        () if value.starts_with(|c: char| c.is_ascii_digit()) && value.contains(['*', '^']) => {
            "work the number out, since TOML has no arithmetic"
        }
        () if value.contains(':') && !value.contains(['"', '\'']) => "put an address in quotes",
        () => "options are TOML lines such as wal_mode = \"fsync\"",
    }
}
